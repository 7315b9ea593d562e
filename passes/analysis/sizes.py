"""Traces the size of a tensor's axis back through views, to the integer that set it."""

from collections.abc import Sequence

from ..ir import Constant, Value, constant
from ..ir.patterns import is_same


def listed(sizes: Value) -> Sequence[Value] | None:
    """The items of a list that nothing can edit, if they are known."""
    if isinstance(sizes, Constant):
        return [Constant(size) for size in sizes.data] if isinstance(sizes.data, list) else None
    construct = sizes.made_by("prim::ListConstruct")
    return construct.inputs if construct is not None and len(sizes.users) == 1 else None


def stated_size(x: Value, axis: int) -> Value | None:
    """The integer that an earlier op was given for this axis. No tensor may be reshaped in place."""
    sizes = _stated_sizes(x)
    return sizes[axis] if -len(sizes) <= axis < len(sizes) and _is_explicit(sizes[axis]) else None


def _stated_sizes(x: Value) -> list[Value]:
    """An integer for each axis, which may be -1, or else none at all."""
    node = x.node
    if node.kind in ("aten::view", "aten::reshape", "aten::expand") and not node.overload:
        return list(listed(node.inputs[1]) or ())
    if node.kind == "aten::contiguous":
        return _stated_sizes(node.inputs[0])
    if (node.kind, node.overload) != ("aten::transpose", "int"):
        return []
    sizes, first, second = _stated_sizes(node.inputs[0]), node.const("dim0"), node.const("dim1")
    if not all(axis is not ... and -len(sizes) <= axis < len(sizes) for axis in (first, second)):
        return []
    sizes[first], sizes[second] = sizes[second], sizes[first]
    return sizes


def is_size_of(size: Value, x: Value, axis: int) -> bool:
    """Whether an integer is provably the size of this axis of ``x``."""
    stated = stated_size(x, axis)
    return _queried_axis(size) == (x, axis) or (stated is not None and is_same(size, stated))


def _queried_axis(size: Value) -> tuple[Value, int] | None:
    node = size.node
    if (node.kind, node.overload) == ("aten::size", "int"):
        return node.inputs[0], node.const("dim")
    query = node.inputs[0].made_by("aten::size") if node.kind == "prim::ListUnpack" else None
    return (query.inputs[0], node.outputs.index(size)) if query and query.output.users == [node] else None


def _is_explicit(size: Value) -> bool:
    """Whether the integer cannot be -1."""
    if isinstance(size, Constant):
        return bool(constant(size) >= 0)
    if size.made_by("aten::mul", "aten::add"):
        return all(map(_is_explicit, size.node.inputs))
    if branch := size.made_by("prim::If"):
        return all(_is_explicit(block.results[branch.outputs.index(size)]) for block in branch.blocks)
    return _queried_axis(size) is not None
