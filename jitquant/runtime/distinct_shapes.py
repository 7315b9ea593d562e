"""Chooses which samples to time, as a model that is fast at one shape may be slow at another."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from ..passes.ir.data import tensors_in

if TYPE_CHECKING:
    from .calls import Call

Shapes = tuple[tuple[int, ...], ...]

_BANDS_PER_DOUBLING = 4


def shapes_of(call: Call) -> Shapes:
    """The shape of each tensor that the call is given. A nested tensor counts as its parts."""
    tensors = tensors_in([call.args, call.kwargs])
    return tuple(tuple(part.shape) for x in tensors for part in (x.unbind() if x.is_nested else [x]))


class _Size(NamedTuple):
    log_elements: float
    shapes: Shapes

    @property
    def band(self) -> int:
        return int(self.log_elements * _BANDS_PER_DOUBLING)


class DistinctShapes:
    """Is shown calls one by one, and gives ``most`` of each method's that differ in shape.

    It holds copies of the least and the greatest call in each band of sizes. The bands grow
    geometrically, so that takes a few times the memory of the greatest call, however many there are.
    """

    def __init__(self, most: int = 3) -> None:
        self._most = most
        self._held: dict[str, dict[_Size, Call]] = {}

    def add(self, call: Call) -> None:
        shapes = shapes_of(call)
        size = _Size(math.log2(1 + sum(map(math.prod, shapes))), shapes)
        held = self._held.setdefault(call.method, {})
        if size in held:
            return
        held[size] = call.copy()
        for inner in sorted(other for other in held if other.band == size.band)[1:-1]:
            del held[inner]

    def calls(self) -> list[Call]:
        """For each method: the least, the greatest and others evenly between, in order of size."""
        return [held[size] for held in self._held.values() for size in _spread(sorted(held), self._most)]


def of_distinct_shapes(calls: Iterable[Call], most: int = 3) -> list[Call]:
    chosen = DistinctShapes(most)
    for call in calls:
        chosen.add(call)
    return chosen.calls()


def starting_with(first: Call, others: Iterable[Call]) -> list[Call]:
    """``first``, and then those of the others that differ from it in method or shape."""
    known = first.method, shapes_of(first)
    return [first, *(call for call in others if (call.method, shapes_of(call)) != known)]


def _spread(sizes: list[_Size], most: int) -> list[_Size]:
    """The two ends of sorted ``sizes``, then each time the one furthest from those already taken."""
    chosen, rest = sizes[:1], sizes[:0:-1]

    def distance(size: _Size) -> float:
        return min(abs(size.log_elements - taken.log_elements) for taken in chosen)

    while rest and len(chosen) < most:
        chosen.append(max(rest, key=distance))
        rest.remove(chosen[-1])
    return sorted(chosen)
