"""The ops that TorchScript has beside torch's operators, in Python, where they take symbolic sizes."""

import functools
import operator
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import is_contiguous_for_memory_format_or_false

from ..export.for_onnx import left_aligned
from ..ir import Node, types
from . import scalars
from .scalars import RuntimeScalar

_FORMATS = {0: torch.contiguous_format, 2: torch.channels_last, 3: torch.channels_last_3d}


def _is_contiguous(x: Tensor, code: int = types.CONTIGUOUS) -> bool:
    """The answer for the general size. It chooses only a layout, so it must not guard any size."""
    return bool(is_contiguous_for_memory_format_or_false(x, memory_format=_FORMATS[code]))


def _tensor(data: Any, dtype: int | None, device: torch.device | None, requires_grad: bool = False) -> Tensor:
    data, wanted = scalars.as_argument(data), None if dtype is None else types.dtype_of_code(dtype)
    return (
        torch.as_tensor(data, dtype=wanted) if isinstance(data, Tensor) else torch.tensor(data, dtype=wanted)
    )


def _same_values(x: Tensor, y: Tensor) -> RuntimeScalar:
    torch._check(_equal(list(x.shape), list(y.shape)), lambda: "it compares tensors of different shapes.")
    return RuntimeScalar((x == y).all())


def _as_list(x: Tensor, *_: int) -> Any:
    return list(map(_as_list, x.unbind())) if x.dim() else RuntimeScalar(x)


def _max_pool1d(
    x: Tensor, window: list[int], stride: list[int], padding: list[int], dilation: list[int], ceil_mode: bool
) -> Tensor:
    """Torch's own op would fix the input's length."""
    settings = [1, *window], [1, *(stride or window)], [0, *padding], [1, *dilation]
    return torch.max_pool2d(x.unsqueeze(-2), *settings, ceil_mode).squeeze(-2).contiguous()


# By op name, for a first operand that is a tensor.
ON_TENSOR: dict[str, Callable[..., Any]] = {
    **{name: getattr(Tensor, name) for name in "dim numel is_floating_point is_complex".split()},
    **{name: operator.attrgetter(name) for name in "device is_cpu is_cuda is_nested is_quantized".split()},
    **dict.fromkeys(["size", "shape"], lambda x, dim=None: list(x.shape) if dim is None else x.size(dim)),
    "stride": lambda x, dim=None: list(x.stride()) if dim is None else x.stride(dim),
    "len": lambda x: x.size(0),
    "dtype": lambda x: types.dtype_code(x.dtype),
    "layout": lambda x: 0,
    "data": Tensor.detach,
    "tolist": _as_list,
    "max_pool1d": _max_pool1d,
    "equal": _same_values,
    "allclose": lambda *args: RuntimeScalar(torch.isclose(*args).all()),
    "_nested_tensor_from_mask_left_aligned": lambda x, mask: RuntimeScalar(left_aligned(mask)),
    "is_contiguous": _is_contiguous,
}


def _without_gradients(node: Node, manager: SimpleNamespace) -> None:
    """Enter or leave a ``with`` block. A file computes no gradients anyway."""
    if not types.show(node.inputs[0].type).startswith("no_grad"):
        raise NotImplementedError("only torch.no_grad can be the subject of a with block.")


# By op name, for those that need their node's attributes or types.
ON_NODE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["Enter", "Exit"], _without_gradients),
    "ConstantChunk": lambda node, x: x.chunk(node.attrs["chunks"], node.attrs["dim"]),
    "CreateObject": lambda node: SimpleNamespace(),
    "GetAttr": lambda node, owner: vars(owner)[node.attrs["name"]],
    "SetAttr": lambda node, owner, data: owner.__dict__.update({node.attrs["name"]: data}),
}

# By op name, for any operands.
ON_ANYTHING: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["unchecked_cast", "unchecked_unwrap_optional", "_unwrap_optional"], lambda x: x),
    **dict.fromkeys(["tensor", "as_tensor"], _tensor),
    **dict.fromkeys(["warn", "Print", "Uninitialized"], lambda *_: None),
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "ListConstruct": lambda *items: list(items),
    "TupleConstruct": lambda *items: items,
    "DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "dict": lambda items=(): dict(items),
    "TupleIndex": operator.getitem,
    # Only messages are formatted, and formatting a size would fix it.
    "format": lambda template, *items: template.format(*map(str, items)),
}


def _in_place(method: str) -> Callable[..., Any]:
    def edit(container: Any, *args: Any) -> Any:
        getattr(container, method)(*args)
        return container

    return edit


def _truth(item: Any) -> Any:
    return item != 0 if isinstance(item, int | float | torch.SymInt | torch.SymFloat) else item


def _any(conditions: Iterable[Any]) -> Any:
    return functools.reduce(operator.or_, conditions, False)


def _all(conditions: Iterable[Any]) -> Any:
    return functools.reduce(operator.and_, conditions, True)


def _equal(left: Any, right: Any) -> Any:
    """For sizes this gives a symbol, which is decided and asserted only where a branch tests it."""
    if not isinstance(left, list):
        return left == right
    return len(left) == len(right) and _all(map(_equal, left, right))


# By op name, for a first operand that is a list or a dict.
ON_CONTAINER: dict[str, Callable[..., Any]] = {
    **{name: _in_place(name) for name in "append extend insert clear reverse update".split()},
    **{name: lambda x, name=name: list(getattr(x, name)()) for name in ("keys", "values", "items")},
    **{name: getattr(operator, name) for name in "add mul".split()},
    "len": len,
    "_infer_size": lambda left, right: list(torch.broadcast_shapes(left, right)),
    "any": lambda items: _any(map(_truth, items)),
    "all": lambda items: _all(map(_truth, items)),
    "sum": sum,
    "list": list,
    "eq": _equal,
    "ne": lambda left, right: torch.sym_not(_equal(left, right)),
    "add_": operator.iadd,
    "copy": lambda x: x.copy(),
    "pop": lambda x, *args: x.pop(*args),
    "get": lambda x, *args: x.get(*args),
    "slice": lambda x, *limits: x[slice(*limits)],
    "__getitem__": operator.getitem,
    "__contains__": lambda x, wanted: _any(_equal(item, wanted) for item in x),
    "_set_item": _in_place("__setitem__"),
    "Delete": operator.delitem,
}
