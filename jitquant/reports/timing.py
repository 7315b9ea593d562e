"""Times models as a server would run them, with torch's optimizer on."""

import contextlib
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.jit import ScriptModule

from ..passes.backend.packing import using_engine
from ..passes.notices import quiet
from ..runtime import engines
from ..runtime.calls import Call, needs

# The executor profiles a graph on its first call and specializes it on its second.
_WARM_UP_CALLS = 3
_FEWEST_CALLS = 5
_MOST_CALLS = 10_000


@dataclass(frozen=True)
class Latency:
    median_ms: float
    p10_ms: float
    p90_ms: float
    calls: int


@dataclass(frozen=True)
class OpTime:
    """Per call of the model, with whatever the op calls in turn."""

    op: str
    calls: float
    ms: float
    share: float


def latencies(subjects: Sequence[ScriptModule], call: Call, seconds: float) -> list[Latency]:
    """The models take turns, so that a busy moment slows them alike."""
    with _serving():
        timers = [_timer(model, call) for model in subjects]
        rounds: list[list[float]] = []
        deadline = time.perf_counter() + seconds
        while len(rounds) < _FEWEST_CALLS or (time.perf_counter() < deadline and len(rounds) < _MOST_CALLS):
            rounds.append([timer() for timer in timers])
    deciles = [statistics.quantiles(times, n=10, method="inclusive") for times in zip(*rounds, strict=True)]
    return [Latency(cuts[4], cuts[0], cuts[8], len(rounds)) for cuts in deciles]


def profile(model: ScriptModule, call: Call) -> list[OpTime]:
    """The time in each kind of op that the graph calls, the slowest first."""
    with _serving():
        timer = _timer(model, call)
        with torch.autograd.profiler.profile() as recording:
            for _ in range(_FEWEST_CALLS):
                timer()
    microseconds: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for event in recording.function_events:
        if _is_called_by_graph(event):
            microseconds[event.name] += event.cpu_time_total
            counts[event.name] += 1
    total = microseconds.total() or 1
    return [
        OpTime(op, counts[op] / _FEWEST_CALLS, spent / 1e3 / _FEWEST_CALLS, spent / total)
        for op, spent in microseconds.most_common()
    ]


def _is_called_by_graph(event: Any) -> bool:
    """Whether this is an op, with only methods around it."""
    caller = event.cpu_parent
    while caller is not None and "::" not in caller.name:
        caller = caller.cpu_parent
    return "::" in event.name and caller is None and event.cpu_parent is not None


@contextlib.contextmanager
def _serving() -> Iterator[None]:
    with quiet(), torch.no_grad():
        yield


def _timer(model: ScriptModule, call: Call) -> Callable[[], float]:
    """A function that makes one call to a warm model, and returns the milliseconds that it took."""
    engine, method = engines.engine_of(model), getattr(model, call.method)

    def timed() -> float:
        private = call.copy(model)
        with using_engine(engine), torch.set_grad_enabled(needs(model).gradients):
            start = time.perf_counter()
            method(*private.args, **private.kwargs)
            return 1e3 * (time.perf_counter() - start)

    for _ in range(_WARM_UP_CALLS):
        timed()
    return timed
