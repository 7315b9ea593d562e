"""Orders the steps by which layers can be eased: those that remove most noise for their time come first."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..passes.quant.request import Request

# A step is cheap if it gains this many decibels for each percent that it adds to the time.
_CHEAP = 0.25


@dataclass(frozen=True)
class Rung:
    """One way to run some layers, with their noise at the outputs and their time."""

    request: Request
    harm: float
    time: float


@dataclass(frozen=True)
class Ladder:
    """Layers that are eased together. Their first rung is the present one, and each takes longer."""

    layers: tuple[str, ...]
    rungs: tuple[Rung, ...]


@dataclass(frozen=True)
class Step:
    """``ladder`` goes to ``rung``. ``harm`` and ``time`` are the whole model's, after all steps so far."""

    ladder: Ladder
    rung: Rung
    harm: float
    time: float


def is_cheap(decibels: float, slowdown: float) -> bool:
    """Whether a gain is worth multiplying the time by ``slowdown``."""
    return decibels >= _CHEAP * 100 * (slowdown - 1)


def steps(ladders: Sequence[Ladder], harm: float, time: float) -> Iterator[Step]:
    """All steps that lower the noise, from a model with this ``harm`` and ``time``. One may skip rungs."""
    queue = [move for index, ladder in enumerate(ladders) for move in _best_move(index, ladder, 0)]
    heapq.heapify(queue)
    while queue:
        _, index, start, end = heapq.heappop(queue)
        ladder = ladders[index]
        old, new = ladder.rungs[start], ladder.rungs[end]
        harm, time = max(harm - old.harm + new.harm, 1e-9 * harm), time + new.time - old.time
        yield Step(ladder, new, harm, time)
        for move in _best_move(index, ladder, end):
            heapq.heappush(queue, move)


def remaining_steps(ladders: Sequence[Ladder], taken: Sequence[Step], harm: float, time: float) -> list[Step]:
    """The steps that bring every ladder to its top after those ``taken``, the cheapest first."""
    reached = {ladder.layers: ladder.rungs[0] for ladder in ladders} | {
        s.ladder.layers: s.rung for s in taken
    }
    if taken:
        harm, time = taken[-1].harm, taken[-1].time
    left = []
    for ladder in sorted(ladders, key=lambda ladder: ladder.rungs[-1].time - reached[ladder.layers].time):
        if reached[ladder.layers] is not ladder.rungs[-1]:
            time += ladder.rungs[-1].time - reached[ladder.layers].time
            left.append(Step(ladder, ladder.rungs[-1], harm, time))
    return left


def _best_move(index: int, ladder: Ladder, start: int) -> list[tuple[float, int, int, int]]:
    """The move with the steepest fall in noise, if any has a fall, as an entry of the queue."""
    old = ladder.rungs[start]
    moves = [
        ((new.harm - old.harm) / (new.time - old.time), index, start, end)
        for end, new in enumerate(ladder.rungs)
        if end > start and new.harm < old.harm
    ]
    return sorted(moves)[:1]
