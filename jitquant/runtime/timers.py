"""Times models against each other."""

import time
from collections.abc import Callable, Sequence

import torch
from torch.jit import ScriptModule

from ..passes.backend.packing import using_engine
from .calls import Call, needs
from .engines import engine_of

# A timer makes one call, and returns the seconds that it took.
Timer = Callable[[], float]

# The executor profiles a graph on its first call and specializes it on its second.
_WARM_UP_CALLS = 3


def warm_timer(model: ScriptModule, call: Call) -> Timer:
    """A timer of the model as a server would run it, with torch's optimizer on."""
    engine, method = engine_of(model), getattr(model, call.method)

    def timed() -> float:
        private = call.copy(model)
        with using_engine(engine), torch.set_grad_enabled(needs(model).gradients):
            start = time.perf_counter()
            method(*private.args, **private.kwargs)
            return time.perf_counter() - start

    for _ in range(_WARM_UP_CALLS):
        timed()
    return timed


def time_interleaved(
    timers: Sequence[Timer], min_rounds: int, max_rounds: int = 0, seconds: float = 0.0
) -> list[list[float]]:
    """Each timer's times. The timers take turns, so that a busy moment slows them alike.

    After ``min_rounds``, it goes on up to ``max_rounds`` while the calls have taken under ``seconds``.
    """
    rounds: list[list[float]] = []
    while len(rounds) < min_rounds or (len(rounds) < max_rounds and seconds > 0):
        rounds.append([timer() for timer in timers])
        seconds -= sum(rounds[-1])
    return list(map(list, zip(*rounds, strict=True)))
