"""The ways in which models make the operands of attention, of shape (batch, head, position, feature).

Each function matches the ops before an operand. A kernel that absorbs them declines any rank but 4.
"""

from typing import Any

import torch

from ...analysis.aliasing import Aliases
from ...analysis.sizes import listed
from ...backend.shared_heads import first_unwritten
from ...ir import Constant, Value
from ...ir.patterns import Pattern, either, is_same, known, op, operand


def maybe_contiguous(x: Pattern) -> Pattern:
    return either(op("aten::contiguous", x), x)


def heads_swapped(x: Pattern) -> Pattern:
    """``x`` with its heads and positions swapped."""
    swapped = op("aten::transpose", x, 1, 2), op("aten::transpose", x, 2, 1)
    return either(*swapped, op("aten::permute", x, [0, 2, 1, 3]))


_X = operand("x")
_HEADS = maybe_contiguous(heads_swapped(op("aten::reshape", maybe_contiguous(_X), operand("shape"))))
_NARROWED = op("aten::narrow", _X, known("axis"), known("start"), known("width"))
_SPLIT = op(("aten::split", "aten::split_with_sizes"), _X, known("widths"), known("axis"))
_TRANSPOSED = either(*(op("aten::transpose", _X, a, b) for a, b in ((2, 3), (3, 2), (-1, -2), (-2, -1))))
_JOINED = op("aten::cat", op("prim::ListConstruct", operand("old"), operand("new")), either(2, -2))


def source(heads: Value, aliases: Aliases) -> tuple[Value, list[Any]]:
    """The tensor that heads were cut from, and the kernel's ``view`` of it, which is empty for no cut."""
    found = first_unwritten(_HEADS, heads, aliases)
    sizes = listed(found["shape"]) if found else None
    if found is None or sizes is None or len(sizes) != 4:
        return heads, []
    whole, *columns = _columns(found["x"], aliases) or (found["x"], -1, 0, -1)
    return whole, [*columns, *sizes]


def _columns(x: Value, aliases: Aliases) -> tuple[Value, int, int, int] | None:
    """The tensor that ``x`` is a part of, with the axis, the start and the width of that part."""
    found = first_unwritten(_NARROWED, x, aliases)
    if found is not None and not found["start"].is_tensor:
        return found["x"], found.const("axis"), found.const("start"), found.const("width")
    parts = x.made_by("prim::ListUnpack")
    found = first_unwritten(_SPLIT, parts.inputs[0], aliases) if parts else None
    if parts is None or found is None:
        return None
    index, widths = parts.outputs.index(x), found.const("widths")
    if isinstance(widths, int):
        widths = [widths] * len(parts.outputs)
    return found["x"], found.const("axis"), sum(widths[:index]), widths[index]


def untransposed(transposed_key: Value) -> Value | None:
    """The key whose last two axes were swapped."""
    found = _TRANSPOSED.first(transposed_key)
    return found["x"] if found else None


def cache_and_new(x: Value, aliases: Aliases) -> tuple[Value, Value] | None:
    """The two tensors that were joined along their positions."""
    found = first_unwritten(_JOINED, x, aliases)
    if found is None:
        return None
    # Hugging Face first copies a cache, by joining it to an empty vector.
    copied = first_unwritten(_JOINED, found["old"], aliases)
    if copied is not None and _is_empty_float_vector(copied["old"]):
        return copied["new"], found["new"]
    if _is_empty_float_vector(found["old"]):
        return None
    return found["old"], found["new"]


def _is_empty_float_vector(x: Value) -> bool:
    while x.made_by("aten::detach") or casts_to_float32(x):
        x = x.node.inputs[0]
    return isinstance(x, Constant) and x.data.shape == (0,) and x.data.dtype == torch.float32


def casts_to_float32(x: Value) -> bool:
    cast = x.made_by("aten::to")
    return cast is not None and cast.has_arg("dtype") and is_same(cast.arg("dtype"), Constant(torch.float32))
