"""Finds the keys and values of grouped-query attention, which models repeat for each head of a group."""

from ..analysis.aliasing import Aliases
from ..analysis.sizes import is_size_of, listed
from ..ir import Node, Value, constant
from ..ir.patterns import Found, Pattern, either, is_same, op, operand

_X = operand("x")
_INTERLEAVED = op("aten::repeat_interleave.self_int", _X, operand("repeats"), either(1, -3))
_EXPANDED = op(
    "aten::reshape", op("aten::expand", op("aten::unsqueeze", _X, 2), operand("wide")), operand("shape")
)


def shared(key: Value, value: Value, aliases: Aliases) -> tuple[Value, Value, Value] | None:
    """The key and the value before each of their heads was repeated, and how often it was."""
    keys, values = _before_repeating(key, aliases), _before_repeating(value, aliases)
    if keys is None or values is None or not is_same(keys[1], values[1]):
        return None
    return keys[0], values[0], keys[1]


def _before_repeating(repeated: Value, aliases: Aliases) -> tuple[Value, Value] | None:
    if found := first_unwritten(_INTERLEAVED, repeated, aliases):
        return found["x"], found["repeats"]
    found = first_unwritten(_EXPANDED, repeated, aliases)
    if found is None:
        return None
    x, wide, shape = found["x"], listed(found["wide"]) or (), listed(found["shape"]) or ()
    if (len(wide), len(shape)) != (5, 4):
        return None
    kept = zip((wide[0], wide[1], wide[3], wide[4]), range(4), strict=True)
    if not all(constant(size) == -1 or is_size_of(size, x, axis) for size, axis in kept):
        return None
    # The number of elements then determines the number of heads.
    return (x, wide[2]) if all(is_size_of(shape[axis], x, axis) for axis in (0, 2, 3)) else None


def first_unwritten(pattern: Pattern, value: Value, aliases: Aliases) -> Found | None:
    """The first match, unless something may write to one of its values before the kernel reads them."""
    found = pattern.first(value)
    if found is None or aliases.is_written(value):
        return None
    return None if any(reads_what_may_change(node, aliases) for node in found.nodes) else found


def reads_what_may_change(node: Node, aliases: Aliases) -> bool:
    """Whether the op might give something else later. Nothing can edit a list that is built for it alone."""
    values: list[Value] = []
    for value in node.inputs:
        is_private = value.made_by("prim::ListConstruct") and value.users == [node]
        values += value.node.inputs if is_private else [value]
    return any(map(aliases.is_written, values))
