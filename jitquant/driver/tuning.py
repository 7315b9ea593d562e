"""Replaces the cost model's estimates by timings, on the user's shapes and machine."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch.jit import ScriptModule

from ..passes import Program
from ..passes.backend.packing import using_engine
from ..passes.notices import quiet
from ..runtime.calls import Call
from ..runtime.timers import time_interleaved, warm_timer
from . import phases

# From quantizing everything, through the estimate itself, to quantizing only sure gains and nothing.
_MARGINS = (0.0, 0.5, 0.75, 1.0, 1.3, 1.7, 2.2, 1e9)
_ROUNDS = 15
# Of candidates that are this close to the fastest, the one that quantizes most wins.
_TIE = 1.02


def fastest_margin(program: Program, samples: Sequence[Call]) -> float:
    """The cost margin whose result runs the samples fastest. The candidates are timed in turns."""
    assert program.target is not None
    candidates: dict[tuple[object, ...], tuple[float, ScriptModule]] = {}
    for margin in _MARGINS:
        trial = program.copy()
        trial.settings = replace(program.settings, cost_margin=margin)
        phases.plan(trial)
        key = tuple((d.name, d.precision, d.weight_format) for d in trial.plan.quantized())
        if key not in candidates:
            candidates[key] = margin, phases.finish(trial)
    modules = {margin: module for margin, module in candidates.values()}
    with quiet(), using_engine(program.target.engine):
        by_sample = [_relative_times(modules, call) for call in samples]
    scores = {margin: sum(times[margin] for times in by_sample) for margin in modules}
    return next(margin for margin, score in scores.items() if score <= _TIE * min(scores.values()))


def _relative_times(modules: Mapping[float, ScriptModule], call: Call) -> dict[float, float]:
    """Each module's time over the fastest one's, so that a small sample counts as much as a large one."""
    times = time_interleaved([warm_timer(module, call) for module in modules.values()], _ROUNDS)
    medians = list(map(statistics.median, times))
    return {margin: median / min(medians) for margin, median in zip(modules, medians, strict=True)}
