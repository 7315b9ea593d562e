"""Run-time checks, for input that the float op refuses and an 8-bit kernel does not.

Such a kernel may give an answer, read past its input, or corrupt its packed weight for later calls.
Each check is meant for ``Builder.inline``, and reads only sizes unless it says otherwise.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..ir import Builder, Constant, Node, Value, constant, types


def is_check(node: Node) -> bool:
    """Whether a branch does nothing but raise one of the errors here."""
    if node.kind != "prim::If" or node.outputs:
        return False
    inner = [each for block in node.blocks for each in block]
    if [each.kind for each in inner] != ["prim::RaiseException"]:
        return False
    return str(constant(inner[0].inputs[0])).startswith("jitquant: ")


def require_sizes(build: Builder, x: Value, least: list[int]) -> None:
    """Raise unless the last axes are at least this long. A 0 leaves an axis unchecked."""
    for axis, size in enumerate(least, -len(least)):
        if size:
            build.inline(check_length, x, axis, size)


def require_float32(build: Builder, x: Value) -> None:
    """Raise on another dtype, which arithmetic would promote, unless an earlier op fixes the dtype."""
    if not all(map(_fixes_dtype, _origins(x))):
        build.inline(check_dtype, x, torch.float32)


def guard_smoothing(multiply: Node) -> None:
    """Raise on input that a smoothing multiply would promote or broadcast, unless a layer has seen it."""
    x, factors = multiply.inputs[0], constant(multiply.inputs[1])
    if not any(map(_is_layer, _origins(x))):
        build = Builder(multiply)
        build.inline(check_dtype, x, factors.dtype)
        build.inline(check_features, x, -1, len(factors))


def _origins(x: Value) -> Iterator[Node]:
    """The nearest nodes before a value that fix its dtype, or whose effect on it is unknown."""
    pending, seen = [x], {x}
    while pending:
        value = pending.pop()
        if isinstance(value, Constant):
            continue
        node, sources = value.node, list[Value]()
        if _fixes_dtype(node):
            yield node
        elif node.kind == "prim::If":
            sources = [block.results[node.outputs.index(value)] for block in node.blocks]
        elif node.signature is not None or node.kind.endswith(("Construct", "Unpack")):
            sources = [source for source in node.inputs if types.is_mutable(source.type)]
        else:
            yield node
        pending += [source for source in sources if source not in seen]
        seen.update(sources)


def _fixes_dtype(node: Node) -> bool:
    if node.signature is None:
        return False
    is_cast = (node.kind, node.overload) == ("aten::to", "dtype")
    return is_cast or _is_layer(node) or node.kind == "aten::size"


def _is_layer(node: Node) -> bool:
    """Whether the op is a target's kernel, dequantizes what one gave, or has a constant weight."""
    if node.signature is None:
        return False
    is_kernel = node.kind == "aten::dequantize" or not node.kind.startswith(("aten::", "prim::"))
    return is_kernel or (node.has_arg("weight") and isinstance(constant(node.arg("weight")), Tensor))


def check_length(x: Tensor, axis: int, least: int) -> None:
    if x.size(axis) < least:
        raise RuntimeError("jitquant: the input is too small for this layer")


def check_features(x: Tensor, axis: int, features: int) -> None:
    if x.size(axis) != features:
        raise RuntimeError("jitquant: the input lacks the channels or the width that this layer takes")


def check_dtype(x: Tensor, dtype: torch.dtype) -> None:
    if x.dtype != dtype:
        raise RuntimeError("jitquant: the input does not have the dtype of this layer's weight")


def check_device(x: Tensor) -> None:
    if not x.is_cpu:
        raise RuntimeError("jitquant: a quantized model runs on the CPU, but its input is on another device")


def check_finite(x: Tensor) -> None:
    """Raise on NaN or infinity. This reads elements."""
    if not math.isfinite(float(x.sum(dtype=torch.float32))):
        raise RuntimeError("jitquant: the input of a quantized layer holds NaN or infinity")


def check_integers(indices: Tensor) -> None:
    if indices.dtype != torch.int64 and indices.dtype != torch.int32:
        raise RuntimeError("jitquant: the indices and offsets of an embedding must be int32 or int64")


def check_rows(indices: Tensor, rows: int) -> None:
    """Raise on an index that is out of range. This reads elements."""
    if indices.numel() > 0 and (int(indices.min()) < 0 or int(indices.max()) >= rows):
        raise IndexError("jitquant: an index is out of range for this embedding")
