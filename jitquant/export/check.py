"""The check that every exported file must pass: its own runtime gives the results that torch gives."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.jit import ScriptModule

from ..metrics import thresholds
from ..passes import Program
from ..passes.errors import CalibrationError, JitquantError, VerificationError, last_line
from ..passes.export.for_onnx import use_fake_quantization
from ..passes.ir.data import tensors_in
from ..passes.notices import quiet
from ..reports.output_figures import OutputMeter
from ..runtime import models
from ..runtime.calls import Call, Inputs, by_method, calls

_TRIALS_PER_METHOD = 4
# Another runtime may quantize biases too, and rounds some values the other way. In a deep model that grows
# to a few times the noise of quantizing the activations.
_MARGIN_DECIBELS = 10.0
_MIN_EXACT_SHARE = 0.75


class CannotRun(VerificationError):
    """A runtime has refused a file or an input, which is less of a fault than a wrong result."""


def trial_calls(model: ScriptModule, inputs: Inputs) -> list[Call]:
    """The first few calls of each method, as the samples give them."""
    trials = []
    for method, samples in (by_method(model, inputs) or {"forward": []}).items():
        first = [
            call.copy() for call in itertools.islice(calls(model, {method: samples}), _TRIALS_PER_METHOD)
        ]
        if not first:
            raise CalibrationError(f"There are no inputs to try {method} on. Give at least one sample.")
        trials += first
    return trials


def flat(result: Any) -> list[torch.Tensor]:
    return list(tensors_in(result))


def fake_quantized(program: Program, activations: bool) -> ScriptModule:
    """A reference graph on floats alone. Without ``activations``, only its weights are quantized."""
    program = program.copy()
    with quiet():
        use_fake_quantization(program, activations)
    return program.to_module(share_weights=True)


@dataclass(frozen=True)
class Case:
    """A call with torch's result, and for a reference graph the result when only weights are quantized."""

    call: Call
    expected: Any
    weight_only: Any = None


@dataclass(frozen=True)
class Reference:
    """The model that a file must match. ``form`` gives its results the structure that the file's have.

    A file that rounds activations in its own way needs ``weight_only``, the model with float activations.
    """

    model: ScriptModule
    weight_only: ScriptModule | None = None
    form: Callable[[Any], Any] = lambda result: result

    def case(self, call: Call) -> Case:
        given = [model for model in (self.model, self.weight_only) if model is not None]
        return Case(call, *(self.form(self.run(model, call)) for model in given))

    def run(self, model: ScriptModule, call: Call) -> Any:
        return models.run(model, call, f"The model's {call.method} raised on a sample")


def check(
    runtime: str,
    run: Callable[[Call], Any],
    cases: Sequence[Case],
    least: float = thresholds.SAME_MODEL,
    typical: Sequence[Case] = (),
) -> float | None:
    """The SQNR of what ``run`` gives, against torch's results. ``runtime`` is its name in errors.

    It raises under ``least``. Cases with a ``weight_only`` result may instead differ by what the quantization
    of activations explains. Where they are too few to show that noise, the ``typical`` ones help.
    """
    meter, least_share = OutputMeter(), 1.0
    for case in cases:
        try:
            actual = run(case.call.copy())
        except JitquantError:
            raise
        except Exception as error:
            raise CannotRun(
                f"{case.call.method} raises in {runtime}, so nothing was written: {last_line(error)}"
            ) from error
        meter.add(case.call.method, case.expected, actual)
    if noises := [_noise(some) for some in (cases, typical) if some and some[0].weight_only is not None]:
        noisiest = min(noise.sqnr or thresholds.FLOAT_KERNEL for noise in noises)
        least = min(thresholds.FLOAT_KERNEL, noisiest - _MARGIN_DECIBELS)
        least_share = _MIN_EXACT_SHARE * min(noise.exact_share for noise in noises)
    if (meter.sqnr is not None and meter.sqnr < least) or meter.exact_share < least_share:
        raise VerificationError(
            f"The file gives other results than the model in {runtime}, so nothing was written: "
            f"{meter.describe()}. A model that draws random numbers cannot be checked."
        )
    return meter.sqnr


def _noise(cases: Sequence[Case]) -> OutputMeter:
    meter = OutputMeter()
    for case in cases:
        meter.add(case.call.method, case.expected, case.weight_only)
    return meter
