"""What an op computes along each axis: the terms in which the op table's rules answer.

A rule gives the shape of an op's result, and says for each axis of each operand whether the op works *along*
it or *across* it. Along an axis, element ``i`` of the result needs only element ``i`` of the operand, so a
slice of the result can be computed from a slice of the operand. ``axis_rules`` and ``view_rules`` have the
rules.

A rule must hold for every input on which the op does not raise. Where it cannot be sure, it raises
``Unproved``. An operand that it does not list is read whole, as a weight is.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ..ir import Constant, Node, Value
from . import symbolic
from .symbolic import Shape, Size, Unproved, sized


@dataclass(frozen=True)
class Read:
    """How an op reads an operand of this ``shape``, or, if it ``broadcasts``, of one that expands to it.

    ``along`` has, for each axis, the result's axis that it runs along, or None if the op works across it.
    """

    value: Value
    shape: Shape
    along: tuple[int | None, ...]
    broadcasts: bool = False


@dataclass(frozen=True)
class Axes:
    """``shape`` is that of each result, unless the op gives a list of tensors, whose shapes are ``parts``.

    An op that ``reshapes`` keeps the order of its operand's elements, and its ``along`` means nothing.
    Along the result's ``indexed`` axes the op also uses each element's index, as a causal mask does.
    Of the ``unread`` tensors it takes only the dtype or the shape.
    """

    shape: Shape
    reads: Sequence[Read]
    parts: Sequence[Shape] | None = None
    reshapes: bool = False
    indexed: Sequence[int] = ()
    unread: Sequence[Value] = ()


class Operands(Protocol):
    """What is known of a node's operands."""

    def shape(self, tensor: Value) -> Shape | None:
        """None for a tensor from outside the analysis. Its ``Read`` is then checked at run time."""

    def tensors(self, values: Sequence[Value]) -> list[Value]:
        """Those of the values that are tensors. It must be known of each whether it is."""

    def items(self, tensors: Value) -> Sequence[Value]: ...

    def number(self, integer: Value) -> Size:
        """An integer that the op computes with. It is fixed, even if it is the batch size."""

    def sizes(self, listed: Value, like: Shape) -> list[Size]:
        """The sizes that a tensor of the shape ``like`` is given, which follow its batch size and length."""


Rule = Callable[[Node, Operands], Axes]


class Rules:
    """A decorator that registers rules. ``relu`` names all overloads, but ``max.dim`` or ``view.`` one."""

    def __init__(self) -> None:
        self.registered: dict[tuple[str, str | None], Rule] = {}

    def __call__(self, names: str) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            for kind, dot, overload in (name.partition(".") for name in names.split()):
                self.registered[kind if "::" in kind else f"aten::{kind}", overload if dot else None] = rule
            return rule

        return register


def shape_of(operands: Operands, tensor: Value) -> Shape:
    shape = operands.shape(tensor)
    if shape is None:
        raise Unproved("has an operand of unknown shape")
    return shape


def integer(operands: Operands, value: Value) -> int:
    known = operands.number(value).constant
    if known is None:
        raise Unproved("has a setting that varies")
    return known


def axis_index(axis: object, rank: int) -> int:
    if not isinstance(axis, int) or not -rank <= axis < rank:
        raise Unproved("works on an unknown axis")
    return axis % rank


def across(value: Value, shape: Shape, axes: Sequence[int], becomes: Sequence[symbolic.Axis] | None) -> Axes:
    """An op that works across these axes, and gives them new sizes or, for None, takes them away."""
    kept = [axis for axis in range(len(shape)) if becomes is not None or axis not in axes]
    new = dict(zip(axes, becomes or (), strict=False))
    along = tuple(None if axis in axes else kept.index(axis) for axis in range(len(shape)))
    return Axes(tuple(new.get(axis, shape[axis]) for axis in kept), [Read(value, shape, along)])


def broadcast_shape(operands: Operands, tensors: Sequence[Value], *others: Shape) -> Shape:
    """The shape that tensors broadcast to. One from outside may have no more axes than the others have."""
    known = [(x, shape) for x in tensors if (shape := operands.shape(x)) is not None]
    shape = symbolic.broadcast([*others, *(shape for x, shape in known if not isinstance(x, Constant))])
    # Where the rest have their samples or positions, these can be cut to fit.
    cut = [shape for x, shape in known if isinstance(x, Constant)]
    if len(known) < len(tensors):
        if not shape:
            raise Unproved("has an operand of unknown shape")
        cut.append(tuple(sized(None) for _ in range(max(map(len, (shape, *cut))))))
    is_fixed = [
        *(symbolic.is_fixed(axis) for axis in reversed(shape)),
        *[True] * max(map(len, cut), default=0),
    ]
    fixed = [tuple(axis if keep else () for axis, keep in zip(x[::-1], is_fixed, strict=False)) for x in cut]
    return symbolic.broadcast([shape, *(reverse[::-1] for reverse in fixed)])


def broadcast_read(operands: Operands, tensor: Value, like: Shape, along: Sequence[int | None]) -> Read:
    """The read of a tensor that broadcasts to ``like``, whose axes run ``along`` those of the result."""
    shape = operands.shape(tensor)
    first = 0 if shape is None else len(like) - len(shape)
    if first < 0:
        raise Unproved("has an operand with too many axes")
    if shape is None or isinstance(tensor, Constant):
        return Read(tensor, like[first:], tuple(along[first:]), broadcasts=True)
    return Read(tensor, shape, tuple(along[first:]))
