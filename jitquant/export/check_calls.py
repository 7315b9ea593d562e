"""Picks the calls that an exported file is checked on."""

import itertools

from torch.jit import ScriptModule

from ..passes.errors import CalibrationError
from ..runtime.calls import Call, Inputs, by_method, calls

_TRIALS_PER_METHOD = 4


def trial_calls(model: ScriptModule, inputs: Inputs) -> list[Call]:
    """The first few calls of each method, with positional arguments only."""
    trials = []
    for method, samples in (by_method(model, inputs) or {"forward": []}).items():
        first = list(itertools.islice(calls(model, {method: samples}), _TRIALS_PER_METHOD))
        if not first:
            raise CalibrationError(f"There are no inputs to try {method} on. Give at least one sample.")
        trials += [call.positional(model).copy() for call in first]
    return trials
