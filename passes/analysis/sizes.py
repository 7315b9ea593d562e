"""Where the size of one axis of a tensor was first stated, as far as views tell."""

from collections.abc import Sequence

from ..ir import Constant, Node, Value, constant
from ..ir.patterns import is_same


def listed(sizes: Value) -> Sequence[Value] | None:
    """The items of a list of integers that nothing can edit, if they are known."""
    if isinstance(sizes, Constant):
        return [Constant(size) for size in sizes.data] if isinstance(sizes.data, list) else None
    made = sizes.made_by("prim::ListConstruct")
    return made.inputs if made is not None and len(sizes.users) == 1 else None


def stated_size(x: Value, axis: int) -> Value | None:
    """The integer that an earlier op was given for this axis. No tensor may be reshaped in place."""
    sizes = _stated_sizes(x)
    return sizes[axis] if -len(sizes) <= axis < len(sizes) and _is_no_wildcard(sizes[axis]) else None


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
    return _asks_for(size) == (x, axis) or (stated is not None and is_same(size, stated))


def _asks_for(size: Value) -> tuple[Value, int] | None:
    node = size.node
    if (node.kind, node.overload) == ("aten::size", "int"):
        return node.inputs[0], node.const("dim")
    if _unpacks_sizes(node):
        return node.inputs[0].node.inputs[0], node.outputs.index(size)
    return None


def _unpacks_sizes(node: Node) -> bool:
    if node.kind != "prim::ListUnpack":
        return False
    return node.inputs[0].made_by("aten::size") is not None and node.inputs[0].users == [node]


def _is_no_wildcard(size: Value) -> bool:
    """Whether the integer cannot be -1."""
    if isinstance(size, Constant):
        return bool(constant(size) >= 0)
    if size.made_by("aten::mul", "aten::add"):
        return all(map(_is_no_wildcard, size.node.inputs))
    return _asks_for(size) is not None
