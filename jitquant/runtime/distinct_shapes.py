"""Chooses which samples to time, as a model that is fast at one shape may be slow at another."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch.jit import ScriptModule

from ..passes.errors import CalibrationError
from ..passes.ir.data import tensors_in
from .calls import Call, calls, calls_with_progress

Shapes = tuple[tuple[int, ...], ...]

_SHAPES_PER_METHOD = 3
_BUCKETS_PER_DOUBLING = 4


def shapes_of(call: Call) -> Shapes:
    """The shape of each tensor that the call is given. A nested tensor counts as its parts."""
    tensors = tensors_in([call.args, call.kwargs])
    return tuple(tuple(part.shape) for x in tensors for part in (x.unbind() if x.is_nested else [x]))


class _Size(NamedTuple):
    log_elements: float
    shapes: Shapes

    @property
    def bucket(self) -> int:
        return int(self.log_elements * _BUCKETS_PER_DOUBLING)


class DistinctShapes:
    """Picks a few calls of each method that differ in shape, from a stream of calls.

    It keeps copies of the smallest and the largest call in each size bucket. The buckets grow
    geometrically, so memory stays within a few times that of the largest call.
    """

    def __init__(self) -> None:
        self._held: dict[str, dict[_Size, Call]] = {}

    def add(self, call: Call) -> None:
        shapes = shapes_of(call)
        size = _Size(math.log2(1 + sum(map(math.prod, shapes))), shapes)
        held = self._held.setdefault(call.method, {})
        if size in held:
            return
        held[size] = call.copy()
        for inner in sorted(other for other in held if other.bucket == size.bucket)[1:-1]:
            del held[inner]

    def calls(self) -> list[Call]:
        """For each method: the smallest call, the largest and others evenly between, in order of size."""
        return [held[size] for held in self._held.values() for size in _spread(sorted(held))]


def of_distinct_shapes(given: Iterable[Call]) -> list[Call]:
    chosen = DistinctShapes()
    for call in given:
        chosen.add(call)
    return chosen.calls()


def one_of_each_shape(model: ScriptModule, method: str, items: Iterable[Any]) -> list[Call]:
    """The first sample and a few of other shapes. They are positional, as tracing renames parameters."""
    if (first := next(calls(model, {method: items}), None)) is None:
        raise CalibrationError(f"There are no samples for {method}.")
    others = of_distinct_shapes(calls_with_progress(model, {method: items}, "reading shapes", progress=True))
    return [call.positional(model) for call in starting_with(first, others)]


def starting_with(first: Call, others: Iterable[Call]) -> list[Call]:
    """``first``, and then those of the others that differ from it in method or shape."""
    known = first.method, shapes_of(first)
    return [first, *(call for call in others if (call.method, shapes_of(call)) != known)]


def _spread(sizes: list[_Size]) -> list[_Size]:
    """The two ends of sorted ``sizes``, then each time the one furthest from those already taken."""
    chosen, rest = sizes[:1], sizes[:0:-1]

    def distance(size: _Size) -> float:
        return min(abs(size.log_elements - taken.log_elements) for taken in chosen)

    while rest and len(chosen) < _SHAPES_PER_METHOD:
        chosen.append(max(rest, key=distance))
        rest.remove(chosen[-1])
    return sorted(chosen)
