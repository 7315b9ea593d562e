"""The safety net: a result is saved, loaded and run before the user gets it."""

import copy
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.jit import ScriptModule

from ..passes import Program, pipelines
from ..passes.backend.packing import active_engine, using_engine
from ..passes.bridge import assembler
from ..passes.errors import VerificationError
from ..passes.measure.logits import logit_widths
from ..passes.measure.noise import Noise
from ..passes.measure.shadow import interrupted_op, read_meter
from ..passes.notices import notify, quiet
from ..passes.ops import table
from ..passes.program.runner import build
from ..passes.quant.plan import Decision
from ..passes.quant.request import Scheme
from ..runtime.calls import Call, last_line, needs
from ..runtime.closeness import PLEASE_REPORT, Finding, changed_dtype, findings
from ..runtime.padding import without_padding
from ..runtime.runs import Run
from ..runtime.soundness import Verdict, verdicts
from ..runtime.validation_set import ValidationSet

_FINDINGS_SHOWN = 3
_MEASURED_STEPS = 32
_FOUR_BITS = ' About 20 dB a layer is usual with 4-bit weights, and effort="high" wins some back.'

# A kernel may round a value the other way; one without a step may differ by its own rounding.
_STEPS_ALLOWED = 1.5
_SQNR_ALLOWED = 25.0
# A float kernel may only sum in another order, or approximate a function as bfloat16 would.
_FLOAT_SQNR_ALLOWED = 40.0


class Inspection(NamedTuple):
    """What a result gave for the samples, how those outputs stand to the floor, and which are poor."""

    outputs: list[Any]
    verdicts: list[Verdict]
    poor: list[Finding]


class SafetyNet:
    """Holds the results of one program against the float model, which it runs only once."""

    def __init__(self, original: ScriptModule, planned: Program, samples: Sequence[Call]) -> None:
        self.original, self.planned, self.samples = original, planned, samples

    @functools.cached_property
    def expected(self) -> list[Any]:
        return self._float_outputs(seed=0)

    @functools.cached_property
    def redrawn(self) -> list[Any]:
        """The float model's outputs for other random numbers."""
        return self._float_outputs(seed=1)

    @functools.cached_property
    def logit_widths(self) -> frozenset[int]:
        return logit_widths(self.planned)

    def _float_outputs(self, seed: int) -> list[Any]:
        assert self.planned.target is not None
        with quiet(), using_engine(self.planned.target.engine):
            return outputs(float_copy(self.original, self.planned), self.samples, seed)

    def inspect(
        self, result: ScriptModule, planned: Program, seeks_faults_at_floor: bool = False
    ) -> Inspection:
        """Raise if the result is broken, rather than merely poor.

        A fault is sought behind a poor output, or on request behind any that is under the floor.
        """
        assert planned.target is not None
        with quiet(), using_engine(planned.target.engine):
            actual = _outputs_after_saving(result, planned, self.samples)
            if changed := changed_dtype(self.samples, self.expected, actual):
                raise VerificationError(
                    f"An output changed from {changed[0]} to {changed[1]}. {PLEASE_REPORT}"
                )
            poor, found = self.poor(actual, planned), self.verdicts(actual)
            if poor or (seeks_faults_at_floor and found and found[0].margin < 0):
                self._find_fault(planned, _listed(poor) or str(found[0]))
        return Inspection(actual, found, poor)

    def poor(self, actual: list[Any], planned: Program) -> list[Finding]:
        is_narrow = any(d.weight_format and d.weight_format.fitted for d in planned.plan.quantized())
        judge = functools.partial(
            findings,
            self.samples,
            self.expected,
            logit_widths=self.logit_widths,
            has_narrow_weights=is_narrow,
        )
        return judge(actual) and judge(actual, self.redrawn)

    def _find_fault(self, planned: Program, complaint: str) -> None:
        unrounded = outputs(build(planned, pipelines.UNROUNDED), self.samples)
        unsound = findings(self.samples, self.expected, unrounded, self.redrawn)
        if broken := [finding for finding in unsound if finding.is_beyond_rounding]:
            raise VerificationError(
                f"The model is wrong ({_listed(broken)}) before any op is quantized: "
                f"a rewrite of the float graph broke it. {PLEASE_REPORT}"
            )
        if faults := kernel_faults(planned, shortened(planned, self.samples)):
            raise VerificationError(
                f"The quantized model is wrong ({complaint}). The first op to diverge from the "
                f"reference graph is {faults[0]}. {PLEASE_REPORT} Leaving that op in float avoids it."
            )

    def verdicts(self, actual: list[Any]) -> list[Verdict]:
        """How each output stands to the floor of repair, the worst first."""
        found = verdicts(self.samples, self.expected, actual, self.logit_widths)
        if found and found[0].margin < 0:
            return verdicts(self.samples, self.expected, actual, self.logit_widths, self.redrawn)
        return found

    def warn(self, planned: Program, poor: Sequence[Finding]) -> None:
        if poor:
            errors = own_errors(planned, shortened(planned, self.samples))
            notify(
                f"The quantized model's outputs are far from the float model's ({_listed(poor)}). "
                + _advice(errors)
                + (_FOUR_BITS if planned.options.weight_bits < 8 else "")
            )


def _advice(errors: dict[str, Noise]) -> str:
    if not errors:
        return "No quantized op ran, so the model is sensitive to the order of float operations."
    worst = sorted(errors, key=lambda name: errors[name].sqnr)[:3]
    layers = ", ".join(f"{name} ({errors[name].sqnr:.1f} dB)" for name in worst)
    return f"The layers that lose most are {layers}. Set min_sqnr or max_drop, or leave them in float."


def _outputs_after_saving(result: ScriptModule, planned: Program, samples: Sequence[Call]) -> list[Any]:
    try:
        loaded = assembler.reload(result, planned.most_archive_bytes())
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise VerificationError(f"The quantized model does not save and load: {last_line(error)}") from error
    try:
        return outputs(loaded, samples)
    except Exception as error:
        culprit = next(iter(kernel_faults(planned, samples)), "an op between the quantized ones")
        raise VerificationError(
            f"The quantized model raises at {culprit}: {last_line(error)}. {PLEASE_REPORT}"
        ) from error


def _listed(poor: Sequence[Finding]) -> str:
    rest = len(poor) - _FINDINGS_SHOWN
    return "; ".join([f.text for f in poor[:_FINDINGS_SHOWN]] + ([f"and {rest} more"] if rest > 0 else []))


def float_copy(model: ScriptModule, program: Program) -> ScriptModule:
    """A model in evaluation mode that may be run without a trace. It is a copy only if need be."""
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
    """The samples with long runs cut short, for measuring single ops."""
    if not any(isinstance(call, Run) and len(call.steps) > _MEASURED_STEPS for call in samples):
        return list(samples)
    return replayable(program, [c.first(_MEASURED_STEPS) if isinstance(c, Run) else c for c in samples])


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


def outputs(model: ScriptModule, samples: Sequence[Call], seed: int = 0) -> list[Any]:
    # A result may be the model's own state, which the next call changes.
    with torch.random.fork_rng(devices=[]):
        # Two models that draw random numbers alike can then be compared.
        torch.default_generator.manual_seed(seed)
        return [Call("", (call.on(model),), {}).copy().args[0] for call in samples]


def own_errors(planned: Program, samples: Sequence[Call]) -> dict[str, Noise]:
    """What each quantized op loses when it is given the float model's own activations."""
    module = build(planned, pipelines.NEAREST_ERRORS)
    for call in samples:
        call.on(module)
    return read_meter(module, planned.plan)


def kernel_faults(planned: Program, samples: Sequence[Call]) -> list[str]:
    """The ops whose kernels raise or stray from the reference graph on the same inputs, in program order."""
    plan, faults = planned.plan, set()
    module = build(planned, pipelines.KERNEL_ERRORS)
    for call in samples:
        try:
            call.on(module)
        except (RuntimeError, torch.jit.Error):
            faults.add(interrupted_op(module, plan))
    for name, error in read_meter(module, plan, float_kernels=True).items():
        if not _is_rounding(error, plan.decisions[name], planned):
            faults.add(name)
    return [name for name in plan.decisions if name in faults]


def _is_rounding(error: Noise, decision: Decision, planned: Program) -> bool:
    if decision.scheme is Scheme.STATIC and decision.output:
        step = planned.plan.sites[decision.output].qparams.scale
        return error.largest <= _STEPS_ALLOWED * step + _bias_error(decision, planned)
    return error.sqnr >= (_FLOAT_SQNR_ALLOWED if decision.has_float_kernel else _SQNR_ALLOWED)


def _bias_error(decision: Decision, planned: Program) -> float:
    """Qnnpack rounds a layer's bias to a multiple of its input's scale times its weight's."""
    if active_engine() != "qnnpack" or not (decision.weight_bytes and decision.inputs):
        return 0.0
    layer = planned.named_nodes()[decision.name]
    largest = max(float(weight.abs().max()) for weight in table.describe(layer).matrices(layer))
    # Half a step, where weights that cannot saturate may have as few as 64 levels on each side.
    return planned.plan.sites[decision.inputs[0]].qparams.scale * largest / 128
