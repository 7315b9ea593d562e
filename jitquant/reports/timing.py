"""Times models as a server would run them, with torch's optimizer on."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.jit import ScriptModule

from ..passes.notices import quiet
from ..runtime.calls import Call
from ..runtime.timers import time_interleaved, warm_timer

_MIN_CALLS = 5
_MAX_CALLS = 10_000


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


def latencies(models: Sequence[ScriptModule], call: Call, seconds: float) -> list[Latency]:
    with quiet():
        seconds_taken = time_interleaved(
            [warm_timer(m, call) for m in models], _MIN_CALLS, _MAX_CALLS, seconds
        )
    deciles = [statistics.quantiles(times, n=10, method="inclusive") for times in seconds_taken]
    return [Latency(1e3 * cuts[4], 1e3 * cuts[0], 1e3 * cuts[8], len(seconds_taken[0])) for cuts in deciles]


def profile(model: ScriptModule, call: Call) -> list[OpTime]:
    """The time in each kind of op that the graph calls, the slowest first."""
    with quiet():
        timer = warm_timer(model, call)
        with torch.autograd.profiler.profile() as recording:
            for _ in range(_MIN_CALLS):
                timer()
    microseconds: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for event in recording.function_events:
        if _is_called_by_graph(event):
            microseconds[event.name] += event.cpu_time_total
            counts[event.name] += 1
    total = microseconds.total() or 1
    return [
        OpTime(op, counts[op] / _MIN_CALLS, spent / 1e3 / _MIN_CALLS, spent / total)
        for op, spent in microseconds.most_common()
    ]


def _is_called_by_graph(event: Any) -> bool:
    """Whether this is an op, with only methods around it."""
    caller = event.cpu_parent
    while caller is not None and "::" not in caller.name:
        caller = caller.cpu_parent
    return "::" in event.name and caller is None and event.cpu_parent is not None
