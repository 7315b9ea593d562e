"""Gives attention a padding mask as it came, where the model spreads it over the queries by indexing.

    %keys = index(%mask, [arange(%b)[:, None, None, None], arange(%k)[None, None, None]])
    %all = arange(%q)[None, None, :, None] >= 0
    attention(..., expand(%all & %keys, ...))              attention(..., %mask[:%b, None, None, :%k])

That is how a mask function, as FlexAttention takes it, is evaluated. Attention broadcasts its mask itself,
so this saves some twenty ops, and a tensor that grows with the square of the length.
"""

from typing import NamedTuple

import torch

from ...analysis.aliasing import Aliases
from ...analysis.flow import closure
from ...analysis.sizes import listed
from ...ir import Builder, Constant, Node, Value, types
from ...program import Program
from ...simplify.dead_code import remove_dead_code

_BOOL = types.dtype_code(torch.bool)


class _Range(NamedTuple):
    """``arange(length)`` along one ``axis`` of a tensor of this ``rank``."""

    length: Value
    axis: int
    rank: int


def simplify_masks(program: Program) -> bool:
    """Let attention broadcast a padding mask, rather than read it once for each query."""
    aliases, changed = Aliases(program), False
    views: dict[Value, Value | None] = {}
    for node in program.walk():
        if node.kind == "aten::scaled_dot_product_attention":
            mask = node.arg("attn_mask")
            if mask not in views:
                views[mask] = _as_view(mask, aliases)
            if (view := views[mask]) is not None:
                node.set_arg("attn_mask", view)
                changed = True
    if changed:
        remove_dead_code(program)
    return changed


def _as_view(mask: Value, aliases: Aliases) -> Value | None:
    expand = mask.made_by("aten::expand")
    both = expand.inputs[0].made_by("aten::__and__") if expand else None
    if expand is None or both is None or not _is_true(both.inputs[0]):
        return None
    keys = both.inputs[1]
    index = keys.node.inputs[0].made_by("aten::index") if _is_cast_to_bool(keys.node) else None
    ranges = _ranges(index.inputs[1], len(listed(expand.inputs[1]) or ())) if index else []
    if index is None or not ranges:
        return None
    source = index.inputs[0]
    steps = closure([mask], lambda x: () if x is source else filter(_holds_variable, x.node.inputs))
    if any(aliases.is_written(x) for x in filter(_holds_variable, steps)):
        return None
    build, view = Builder(expand), source
    for axis, each in enumerate(ranges):
        view = build.op("aten::narrow", view, axis, 0, each.length)
    for axis in sorted(set(range(ranges[0].rank)) - {each.axis for each in ranges}):
        view = build.op("aten::unsqueeze", view, axis)
    return build.op("aten::to.dtype", view, torch.bool)


def _holds_variable(x: Value) -> bool:
    return not isinstance(x, Constant) and types.holds_tensor(x.type)


def _ranges(indices: Value, rank: int) -> list[_Range]:
    """The indices, if they are ranges along ever later axes of tensors of this rank."""
    items = listed(indices) or ()
    ranges = [each for each in map(_range, items) if each is not None and each.rank == rank]
    axes = [each.axis for each in ranges]
    return ranges if len(ranges) == len(items) and axes == sorted(set(axes)) else []


def _range(x: Value) -> _Range | None:
    if isinstance(x, Constant):
        return None
    node = x.node
    if (node.kind, node.overload) == ("aten::arange", ""):
        is_plain = node.inputs[0].type == types.INT and node.const("dtype") is None
        return _Range(node.inputs[0], 0, 1) if is_plain else None
    if node.kind == "aten::add" and node.overload == "Scalar" and type(node.const("other")) is int:
        return _range(node.inputs[0]) if node.const("other") == 0 else None
    inner = _range(node.inputs[0]) if node.kind == "aten::unsqueeze" else None
    if inner is None or not isinstance(axis := node.const("dim"), int):
        return None
    return _Range(inner.length, inner.axis + (axis % (inner.rank + 1) <= inner.axis), inner.rank + 1)


def _is_true(x: Value) -> bool:
    """Whether each element is True."""
    if isinstance(x, Constant) or not x.is_tensor:
        return False
    node = x.node
    if node.kind == "aten::__and__":
        return all(map(_is_true, node.inputs))
    if node.kind == "aten::new_ones":
        return bool(node.const("dtype") == _BOOL)
    if (node.kind, node.overload) == ("aten::ge", "Scalar"):
        return node.const("other") == 0 and _range(node.inputs[0]) is not None
    return _is_cast_to_bool(node) and _is_true(node.inputs[0])


def _is_cast_to_bool(node: Node) -> bool:
    return node.kind == "aten::to" and node.has_arg("dtype") and node.const("dtype") == _BOOL
