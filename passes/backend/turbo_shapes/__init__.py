"""The shape functions of the turbo ops, which ``torch.export`` and ``torch.compile`` trace with.

Each takes its op's arguments by name, and describes the results with ``Meta``. They are in Python because
LibTorch's stable ABI has no symbolic sizes.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from . import float_ops, quantized_ops
from .meta import Meta

SHAPE_FUNCTIONS: dict[str, Callable[..., Any]] = quantized_ops.SHAPE_FUNCTIONS | float_ops.SHAPE_FUNCTIONS


def register(ops: Any) -> None:
    """Give a shape function to each overload in ``ops``, which is the library's namespace."""
    for name, function in SHAPE_FUNCTIONS.items():
        packet = getattr(ops, name)
        for overload in packet.overloads():
            op = getattr(packet, overload)
            torch.library.register_fake(op, functools.partial(_fake, op, function))


def by_name(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call of this overload, with its defaults."""
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def _fake(op: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    arguments = by_name(op, args, kwargs)
    described = function(**arguments)
    first, *others = described if isinstance(described, tuple) else [described]
    if "dim_order" in arguments:
        if first is None:
            raise ValueError(f"{op} takes only the dtypes and sizes that its kernel does.")
        first = Meta(first.shape, first.dtype, arguments["dim_order"])
    tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
    # Torch also calls this if one real tensor is on the meta device, and the result would be uninitialized.
    if first is not None and (devices := {x.device.type for x in tensors} - {"cpu"}):
        raise ValueError(f"{op} runs on the CPU, but was given a tensor on {min(devices)}.")
    results = tuple(None if meta is None else meta.empty(tensors[0]) for meta in (first, *others))
    return results if others else results[0]
