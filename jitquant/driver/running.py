"""Runs a program's modules on samples, so that their outputs can be compared."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.jit import ScriptModule

from ..passes import Program
from ..passes.bridge import assembler
from ..runtime.calls import Call, needs
from ..runtime.padding import without_padding
from ..runtime.validation_set import ValidationSet, spread

# How many samples of each method serve to measure single ops.
_FEW_SAMPLES = 4


@contextlib.contextmanager
def seeded(seed: int = 0) -> Iterator[None]:
    """Two models that draw random numbers alike can be compared, if each starts from one seed."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def outputs(model: ScriptModule, samples: Sequence[Call]) -> list[Any]:
    with seeded():
        return unseeded_outputs(model, samples)


def unseeded_outputs(model: ScriptModule, samples: Sequence[Call]) -> list[Any]:
    # A result may be the model's own state, which the next call changes.
    return [Call("", (call.on(model),), {}).copy().args[0] for call in samples]


def float_copy(model: ScriptModule, program: Program) -> ScriptModule:
    """A model in evaluation mode that can be run without changing this one. It is a copy only if need be."""
    if needs(model).gradients:
        # A deep copy would pass its gradients on to the caller's parameters.
        return assembler.reload(model).eval()
    if program.live_state() or any(getattr(module, "training", False) for module in model.modules()):
        return copy.deepcopy(model).eval()
    return model


def samples_for(program: Program, kept: ValidationSet | list[Call]) -> list[Call]:
    """The samples that a program's result is judged on, in the forms that its outputs call for."""
    has_state = bool(program.used_state())
    samples = kept if isinstance(kept, list) else kept.samples(has_state)
    if has_state:
        return replayable(program, samples)
    module = functools.cache(lambda: program.to_module(share_weights=True))
    return without_padding(program, samples, lambda call: outputs(module(), [call])[0])


def shortened(program: Program, samples: Sequence[Call]) -> list[Call]:
    """The samples with long sequences of calls cut short, for measuring single ops."""
    return replayable(program, [call.shortened() for call in samples])


def few(program: Program, samples: Sequence[Call]) -> list[Call]:
    return shortened(program, spread(samples, _FEW_SAMPLES))


def replayable(program: Program, samples: Sequence[Call]) -> list[Call]:
    """The samples before the first that the program refuses, as one with state may if it misses others."""
    if samples and program.used_state():
        module = program.to_module(share_weights=True)
        for index, call in enumerate(samples):
            try:
                outputs(module, [call])
            except (RuntimeError, IndexError, torch.jit.Error):
                return list(samples[:index])
    return list(samples)
