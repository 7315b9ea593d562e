"""Replaces the cost model's estimates by timings, on the user's shapes and machine."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter

import torch

from . import stages
from .calibration import Call, needs
from .passes import Program
from .passes.bridge.quiet import quiet
from .passes.targets.packing import using_engine

# From quantizing everything, through the estimate itself, to quantizing only sure gains and nothing.
_MARGINS = (0.0, 0.5, 0.75, 1.0, 1.3, 1.7, 2.2, 1e9)
_ROUNDS = 15
_WARM_UP = 3
# Of candidates that are this close to the fastest, the one that quantizes most wins.
_TIE = 1.02


def fastest_margin(program: Program, samples: Sequence[Call]) -> float:
    """The cost margin whose result runs the samples fastest. The candidates are timed in turns."""
    assert program.target is not None
    candidates: dict[tuple[object, ...], tuple[float, torch.jit.ScriptModule]] = {}
    for margin in _MARGINS:
        trial = program.copy()
        trial.options = replace(program.options, cost_margin=margin)
        stages.plan(trial)
        if (key := tuple((d.name, d.scheme, d.per_row) for d in trial.plan.quantized())) not in candidates:
            candidates[key] = margin, stages.finish(trial)
    times: dict[float, list[float]] = {margin: [] for margin, _ in candidates.values()}
    gradients = any(needs(module).gradients for _, module in candidates.values())
    with quiet(), torch.set_grad_enabled(gradients), using_engine(program.target.engine):
        for _ in range(_WARM_UP + _ROUNDS):
            for margin, module in candidates.values():
                calls = [call.copy(module) for call in samples]
                start = perf_counter()
                for call in calls:
                    getattr(module, call.method)(*call.args, **call.kwargs)
                times[margin].append(perf_counter() - start)
    medians = {margin: statistics.median(taken[_WARM_UP:]) for margin, taken in times.items()}
    return next(margin for margin, taken in medians.items() if taken <= _TIE * min(medians.values()))
