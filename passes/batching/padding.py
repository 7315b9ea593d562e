"""Proves that an op which works across positions needs only the first few.

A batch is trimmed to some length, and each tensor then holds the first positions of the untrimmed one. That
stays so through a sum if the other positions hold zeros, through a softmax if a mask hides them, and so on.
Each such op *demands* that no position is trimmed which some mask leaves live. The masks are read at run
time, so they may have holes, empty rows and any values.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch

from ..ir import Node, Value, constant, types
from ..ops import kinds, table
from ..ops.axes import Axes, Read
from ..ops.symbolic import LENGTH, count
from ..ops.traits import Trait
from ..ops.view_rules import span
from .assumptions import Input

_COPIES = kinds.aten("contiguous clone detach alias expand_as _unsafe_view")
_CASTS = kinds.aten("to type_as")
_FLOAT32 = types.dtype_code(torch.float32)
_MATMULS = kinds.aten("matmul bmm mm baddbmm")
_ATTENTIONS = ("aten::scaled_dot_product_attention", "composite::attention", "composite::eager_attention")


class Live(Enum):
    """Which positions a mask leaves live."""

    NONZERO = auto()
    ZERO = auto()
    # Those that a softmax weighs, once the mask is added to its scores or has filled them.
    WEIGHED = auto()
    # As in torch's attention: NONZERO for a boolean mask, and WEIGHED for any other.
    ATTENDED = auto()
    # The mask holds their indices.
    INDEXED = auto()


@dataclass(frozen=True)
class Term:
    """A mask that is added to scores or, with a ``fill``, replaces some.

    ``axes`` pairs each axis of positions of the scores with that of the mask.
    """

    mask: Input
    axes: tuple[tuple[int, int], ...]
    fill: float | None = None


@dataclass(frozen=True)
class Demand:
    """The positions along a mask's ``axis`` that are live, and ``spare`` more, must not be trimmed.

    For scores, ``terms`` has all that was applied to them, of which the mask is the last.
    """

    live: Live
    mask: Input
    axis: int | None
    terms: tuple[Term, ...] = ()
    spare: int = 0


@dataclass(frozen=True)
class _Filled:
    """If the demand is met, a tensor would hold ``value`` at all trimmed positions along ``axis``.

    A tensor that ``is_mask`` has the very elements of the demand's mask.
    """

    axis: int
    value: float
    demand: Demand
    is_mask: bool = False


class Padding:
    """Axes are counted from the last. ``least`` positions are always needed."""

    def __init__(self) -> None:
        self.demands: dict[Demand, None] = {}
        self.least = 1
        self._filled: dict[Value, _Filled] = {}
        # What layers and matmuls give is taken to be small beside what a mask adds.
        self._scores: dict[Value, tuple[Term, ...]] = {}
        self._inputs: dict[Value, Input] = {}

    def visit(self, node: Node, axes: Axes, inputs: Sequence[Input | None]) -> set[tuple[int, int]]:
        """The reads, by number, and their axes across which the op needs only what it has now demanded."""
        if not axes.reads:
            return set()
        self._inputs = {read.value: x for read, x in zip(axes.reads, inputs, strict=True) if x is not None}
        kind, result = kinds.functional(node.kind), node.outputs[0]
        if (filled := self._filling(kind, node, axes)) is not None and axes.shape[filled.axis] == (LENGTH,):
            self._filled[result] = filled
        if (terms := self._terms(kind, node, axes)) is not None:
            self._scores[result] = terms
        crossed = [
            (index, axis)
            for index, read in enumerate(axes.reads)
            for axis in _positions(read)
            if read.along[axis] is None
        ]
        return (
            set(crossed)
            if crossed and not axes.reshapes and self._excuse(kind, node, axes, crossed)
            else set()
        )

    def pass_on(self, source: Value, same: Value) -> None:
        """Note that two values are one tensor."""
        if source in self._filled:
            self._filled[same] = self._filled[source]
        if source in self._scores:
            self._scores[same] = self._scores[source]

    def _excuse(self, kind: str, node: Node, axes: Axes, crossed: list[tuple[int, int]]) -> bool:
        if kind in _ATTENTIONS:
            return self._attention(node, axes, crossed)
        if kind in _MATMULS:
            zeros = [self._zeros(axes.reads[index], axis) for index, axis in crossed]
            return crossed == [(0, -1), (1, -2)] and self._demand(zeros[0] or zeros[1])
        if len(crossed) > 1 or crossed[0][0] != 0:
            return False
        read, axis = axes.reads[0], crossed[0][1]
        if (taken := span(node)) is not None and taken.start >= 0 and (taken.stop or -1) > 0:
            self.least = max(self.least, taken.stop)
            return True
        if kind == "aten::gather":
            indices = self._inputs.get(node.arg("index"))
            return self._demand(Demand(Live.INDEXED, indices, None) if indices else None)
        if kind == "aten::sum":
            return self._demand(self._zeros(read, axis))
        if kind in kinds.aten("amax amin max min") and (filled := self._known(read)) and filled.axis == axis:
            # One of the equal values stands for all. An index could tell which, unless it is not read.
            is_indexed = any(value.users for value in node.outputs[1:])
            return not is_indexed and self._demand(replace(filled.demand, spare=1))
        if kind == "aten::softmax" and (demand := _weighed(self._scores.get(read.value, ()), axis)):
            self._filled[node.output] = _Filled(axis, 0.0, demand)
            return self._demand(demand)
        return False

    def _attention(self, node: Node, axes: Axes, crossed: list[tuple[int, int]]) -> bool:
        is_eager = node.has_arg("transposed_key")
        keys = [(1, -1 if is_eager else -2), (2, -2)]
        if crossed[:2] != keys or any(index < 3 for index, _ in crossed[2:]):
            return False
        if not is_eager and node.const("is_causal") is True and axes.shape[-2] == (LENGTH,):
            return True
        terms = [self._term(read) for read in axes.reads[3:]]
        if is_eager and terms and axes.reads[-1].value is node.arg("hidden"):
            terms[-1] = _filling_with(terms[-1], node.arg("fill"))
        demand = None if None in terms else _weighed([term for term in terms if term], -1)
        return self._demand(demand if is_eager or demand is None else replace(demand, live=Live.ATTENDED))

    def _demand(self, demand: Demand | None) -> bool:
        if demand is not None:
            self.demands[demand] = None
        return demand is not None

    def _known(self, read: Read) -> _Filled | None:
        """What an operand holds at trimmed positions. One from outside can be asked to hold zeros."""
        mask = self._inputs.get(read.value)
        if mask is None:
            return self._filled.get(read.value)
        axes = mask.axes(LENGTH)
        return _Filled(axes[-1], 0.0, Demand(Live.NONZERO, mask, axes[-1]), is_mask=True) if axes else None

    def _zeros(self, read: Read, axis: int) -> Demand | None:
        filled = self._known(read)
        return filled.demand if filled and (filled.axis, filled.value) == (axis, 0) else None

    def _filling(self, kind: str, node: Node, axes: Axes) -> _Filled | None:
        """What the result holds at trimmed positions."""
        known = [self._known(read) for read in axes.reads]
        first = known[0]
        if _moves(kind, node):
            axis = _moved(first.axis, axes) if first else None
            return replace(first, axis=axis) if first and axis is not None else None
        if kind == "aten::masked_fill" and (fill := _number(node.arg("value"))) is not None:
            hidden = known[1]
            if hidden and axes.reads[1].value in self._inputs:
                return _Filled(hidden.axis, fill, replace(hidden.demand, live=Live.ZERO))
            return _Filled(hidden.axis, fill, hidden.demand) if hidden and hidden.value == 1 else None
        zeros = [replace(filled, is_mask=False) for filled in known if filled and filled.value == 0]
        if kind == "aten::mul" or (kind in _CASTS and zeros):
            return zeros[-1] if zeros else None
        if kind == "aten::eq" and len(known) == 1 and zeros and constant(node.inputs[1]) == 0:
            return replace(zeros[0], value=1.0)
        return None

    def _terms(self, kind: str, node: Node, axes: Axes) -> tuple[Term, ...] | None:
        """The masks that were applied to the result, if it is a tensor of scores."""
        reads, is_plain = axes.reads, all(node.const(x) == 1 for x in ("alpha", "beta") if node.has_arg(x))
        before = self._scores.get(reads[0].value)
        if kind in _MATMULS or kind in ("aten::linear", "aten::tanh"):
            return _applied((), [self._term(read) for read in reads[2:]]) if is_plain else None
        if before is None or (len(reads) == 1 and kind == "aten::add"):
            return None
        if kind == "aten::masked_fill":
            return _applied(before, [_filling_with(self._term(reads[1]), node.arg("value"))])
        if kind == "aten::add" and is_plain:
            is_score = self._scores.get(reads[1].value) == ()
            return before if is_score else _applied(before, [self._term(reads[1])])
        if kind in _CASTS and node.has_arg("dtype") and node.const("dtype") == _FLOAT32:
            return before
        if _moves(kind, node):
            return tuple(_moved_term(term, axes) for term in before)
        return () if before == () and kind in ("aten::mul", "aten::div") and _is_modest(node, kind) else None

    def _term(self, read: Read) -> Term | None:
        if (mask := self._inputs.get(read.value)) is not None:
            return Term(mask, tuple((axis, axis) for axis in mask.axes(LENGTH)))
        copy = self._filled.get(read.value)
        if copy is None or not copy.is_mask or copy.demand.axis is None:
            return None
        return Term(copy.demand.mask, ((copy.axis, copy.demand.axis),))


def _positions(read: Read) -> list[int]:
    return [axis for axis, factors in enumerate(read.shape, -len(read.shape)) if factors == (LENGTH,)]


def _moves(kind: str, node: Node) -> bool:
    """Whether each element of the result is one of the operand's, at the same sample and positions."""
    return kind in _COPIES or (table.has(node, Trait.VIEW) and kind != "aten::pad")


def _moved(axis: int, axes: Axes) -> int | None:
    """The result's axis for an axis of positions of the operand."""
    read, rank = axes.reads[0], len(axes.shape)
    if not axes.reshapes:
        along = read.along[axis]
        return None if along is None else along - rank
    # A reshape keeps their order.
    later = count(read.shape[axis:], LENGTH)
    return next((n for n in range(-1, -rank - 1, -1) if count(axes.shape[n:], LENGTH) == later), None)


def _moved_term(term: Term, axes: Axes) -> Term:
    pairs = ((_moved(axis, axes), own) for axis, own in term.axes)
    return replace(term, axes=tuple((axis, own) for axis, own in pairs if axis is not None))


def _number(value: Value) -> float | None:
    """A constant number, which a trace may hold as a 0-d tensor."""
    data = constant(value)
    return float(data) if isinstance(data, int | float) or getattr(data, "shape", None) == () else None


def _is_modest(node: Node, kind: str) -> bool:
    """Whether a product or a quotient makes its first operand no larger."""
    factor = _number(node.inputs[1])
    return factor is not None and (abs(factor) <= 1 if kind == "aten::mul" else abs(factor) >= 1)


def _filling_with(term: Term | None, value: Value) -> Term | None:
    fill = _number(value)
    return replace(term, fill=fill) if term is not None and fill is not None else None


def _applied(before: tuple[Term, ...], terms: list[Term | None]) -> tuple[Term, ...] | None:
    return None if None in terms else (*before, *filter(None, terms))


def _weighed(terms: Sequence[Term], axis: int) -> Demand | None:
    """The demand of a softmax along ``axis``."""
    own = dict(terms[-1].axes).get(axis) if terms else None
    return None if own is None else Demand(Live.WEIGHED, terms[-1].mask, own, tuple(terms))
