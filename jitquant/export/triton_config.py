"""The ``config.pbtxt`` that describes a model's tensors to Triton."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..passes.errors import ModelError

ANY_SIZE = -1
_TYPES = {
    torch.bool: "BOOL", torch.uint8: "UINT8", torch.int8: "INT8", torch.int16: "INT16", torch.int32: "INT32",
    torch.int64: "INT64", torch.float16: "FP16", torch.float32: "FP32", torch.float64: "FP64",
}  # fmt: skip


class Port(NamedTuple):
    """An input or an output. ``shape`` includes the batch."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]


def output_name(key: str, index: int) -> str:
    """Triton reads the place in the tuple after the first ``__``. A key may be any text, so it is cleaned."""
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', key).strip('_') or 'output'}__{index}"


def config_text(inputs: Sequence[Port], outputs: Sequence[Port], max_batch_size: int, optimizes: bool) -> str:
    """It has no ``name``, so Triton takes the folder's. A ``max_batch_size`` of 0 means no batching."""
    lines = ['backend: "pytorch"', f"max_batch_size: {max_batch_size}"]
    for kind, ports in (("input", inputs), ("output", outputs)):
        lines += [f"{kind} {{ {_fields(port, max_batch_size > 0)} }}" for port in ports]
    lines += ["dynamic_batching { }"] * (max_batch_size > 0)
    lines.append("instance_group { kind: KIND_CPU }")
    if not optimizes:
        lines.append('parameters { key: "DISABLE_OPTIMIZED_EXECUTION" value { string_value: "true" } }')
    return "".join(f"{line}\n" for line in lines)


def _fields(port: Port, is_batched: bool) -> str:
    if port.dtype not in _TYPES or not port.shape or 0 in port.shape:
        raise ModelError(
            f"Triton's PyTorch back end cannot pass {port.name}, which is {port.dtype} of the shape "
            f"{list(port.shape)}. It takes plain numbers, in at least one axis."
        )
    dims = list(port.shape[is_batched:])
    # One number for each row has to travel in an axis of its own.
    shape = f"dims: {dims}" if dims else "dims: [1] reshape { shape: [] }"
    return f'name: "{port.name}" data_type: TYPE_{_TYPES[port.dtype]} {shape}'
