"""Validation: a quantized model is saved, loaded, run and held against the float model."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.jit import ScriptModule

from ..metrics import judge, thresholds
from ..metrics.judge import Verdict
from ..metrics.output_error import Errors, errors_between
from ..metrics.thresholds import Tolerance
from ..passes import Program, pipelines
from ..passes.backend.packing import using_engine
from ..passes.bridge import process, scratch_weights
from ..passes.errors import PLEASE_REPORT, VerificationError, last_line
from ..passes.log import timed
from ..passes.measure.logits import logit_widths
from ..passes.notices import notify, quiet
from ..passes.planning.passes import target_of
from ..passes.program.runner import build
from ..runtime.calls import Call
from . import diagnosis, running

_SHOWN = 3
_FOUR_BITS = " About 20 dB a layer is usual with 4-bit weights."


class Validator:
    """Holds the quantized forms of one float ``program`` against the ``original`` model, which runs once."""

    def __init__(self, original: ScriptModule, program: Program, samples: Sequence[Call]) -> None:
        self.original, self.program, self.samples = original, program, samples
        self.methods, self._is_random = [call.method for call in samples], False

    @functools.cached_property
    def logit_widths(self) -> frozenset[int]:
        return logit_widths(self.program)

    @functools.cached_property
    def expected(self) -> list[Any]:
        expected, self._is_random = self._float_outputs(seed=0)
        return expected

    def run_float_model(self) -> None:
        """Compute what ``expected`` and ``chance`` keep."""
        _ = self.chance
        scratch_weights.page_out()
        process.release_heap()

    @functools.cached_property
    def chance(self) -> Errors:
        """How far the float model's outputs move with other random numbers. Most models draw none."""
        if not (self.expected and self._is_random):
            return {}
        return errors_between(self.methods, self.expected, self._float_outputs(seed=1)[0])

    def _float_outputs(self, seed: int) -> tuple[list[Any], bool]:
        """The float model's outputs, and whether it drew random numbers for them."""
        with self._on_target(), running.seeded(seed):
            model, state = running.float_copy(self.original, self.program), torch.get_rng_state()
            return running.unseeded_outputs(model, self.samples), not torch.equal(
                state, torch.get_rng_state()
            )

    @contextlib.contextmanager
    def _on_target(self) -> Iterator[None]:
        with quiet(), using_engine(target_of(self.program).engine):
            yield

    def errors(self, model: ScriptModule) -> Errors:
        """The errors of a model that may be run."""
        with self._on_target():
            return self._errors(running.outputs(model, self.samples))

    def errors_of_saved(self, reload: Callable[[], ScriptModule], planned: Program) -> Errors:
        """The errors of a model once it is saved and loaded. Raise if any of that fails."""
        with self._on_target():
            try:
                loaded = reload()
            except (OSError, MemoryError):
                raise
            except Exception as error:
                raise VerificationError(
                    f"The quantized model does not save and load: {last_line(error)}"
                ) from error
            try:
                actual = running.outputs(loaded, self.samples)
            except Exception as error:
                faults = diagnosis.kernel_faults(planned, self.samples) or [
                    "an op between the quantized ones"
                ]
                raise VerificationError(
                    f"The quantized model raises at {faults[0]}: {last_line(error)}. {PLEASE_REPORT}"
                ) from error
        return self._errors(actual)

    def _errors(self, actual: list[Any]) -> Errors:
        errors = errors_between(self.methods, self.expected, actual, self.logit_widths) if actual else {}
        if changed := next(filter(None, (error.changed_dtype for error in errors.values())), None):
            raise VerificationError(f"An output changed from {changed[0]} to {changed[1]}. {PLEASE_REPORT}")
        return errors

    def verdicts(self, errors: Errors, tolerance: Tolerance = thresholds.REQUIRED) -> list[Verdict]:
        """How each output stands to a tolerance, the worst first. What chance explains is left out."""
        found = judge.verdicts(errors, tolerance)
        return judge.verdicts(errors, tolerance, self.chance) if found and not found[0].is_met else found

    def unusable(self, errors: Errors, planned: Program) -> list[Verdict]:
        """The outputs that deserve a warning."""
        has_low_bits = any(d.weight_format and d.weight_format.searched for d in planned.plan.quantized())
        tolerance = thresholds.USABLE_AT_4_BITS if has_low_bits else thresholds.USABLE
        return [verdict for verdict in self.verdicts(errors, tolerance) if not verdict.is_met]

    def find_fault(self, planned: Program, failed: Sequence[Verdict]) -> None:
        """Raise if a rewrite of the float graph or a kernel is to blame for these outputs."""
        with timed("checking the float graph"), self._on_target():
            in_float = self.errors(build(planned, pipelines.REWRITTEN_FLOAT))
        floats = {name: error for name, error in in_float.items() if error.is_float}
        if broken := [verdict for verdict in self.verdicts(floats, thresholds.USABLE) if not verdict.is_met]:
            raise VerificationError(
                f"The model is wrong ({_listed(broken)}) before any op is quantized: "
                f"a rewrite of the float graph broke it. {PLEASE_REPORT}"
            )
        self.check_kernels(planned, failed, running.shortened(planned, self.samples))

    def check_kernels(self, planned: Program, failed: Sequence[Verdict], samples: Sequence[Call]) -> None:
        with timed("checking the kernels"), self._on_target():
            faults = diagnosis.kernel_faults(planned, samples)
        if faults:
            raise VerificationError(
                f"The quantized model is wrong ({_listed(failed)}). The first op to diverge from the "
                f"reference graph is {faults[0]}. {PLEASE_REPORT} Leaving that op in float avoids it."
            )

    def warn(self, planned: Program, unusable: Sequence[Verdict]) -> None:
        errors = diagnosis.own_errors(planned, running.shortened(planned, self.samples))
        worst = sorted(errors, key=lambda name: errors[name].sqnr)[:_SHOWN]
        layers = ", ".join(f"{name} ({errors[name].sqnr:.1f} dB)" for name in worst)
        advice = f"The layers that lose most are {layers}. Set min_sqnr or max_drop, or leave them in float."
        notify(
            f"The quantized model's outputs are far from the float model's ({_listed(unusable)}). "
            + (
                advice
                if errors
                else "No quantized op ran, so the model is sensitive to the order of float operations."
            )
            + (_FOUR_BITS if planned.settings.weight_bits < 8 else "")
        )


def _listed(verdicts: Sequence[Verdict]) -> str:
    rest = len(verdicts) - _SHOWN
    return "; ".join([*map(str, verdicts[:_SHOWN]), *([f"and {rest} more"] if rest > 0 else [])])
