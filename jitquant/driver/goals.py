"""What the mixed-precision search raises layers for: repair, the user's budget, or good 4-bit weights."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from torch.jit import ScriptModule

from ..metrics import judge, thresholds
from ..metrics.judge import Verdict
from ..metrics.output_error import errors_between
from ..metrics.thresholds import Tolerance
from ..options import Options
from ..passes.backend.packing import using_engine
from ..passes.bridge import introspection
from ..passes.errors import BudgetError, ConfigError, JitquantError, VerificationError
from ..passes.measure.noise import Noise
from ..passes.planning.passes import target_of
from ..passes.quant.request import Origin
from ..runtime import models
from ..runtime.calls import inference
from ..runtime.devices import accept_any_device
from .tradeoffs import Choices, Step
from .trials import Trial

_NO_ERROR = Verdict("the model", math.inf, "no error")


@dataclass
class Goal:
    """A goal that only a trial can show to be met. The fields are those of repair.

    Attributes:
        name: Who raised a layer, as a reason says it.
        headroom: The decibels past the tolerance to aim for, as other data may do a little worse.
        ample: Cheap steps go on up to this margin, which a model that needs no repair often has.
        most_retreats: How many more trials may go into finding fewer steps that are enough.
        least_saving: Those trials are made only while they could save this share of the time.
        may_skip: A layer may be raised past a precision that is never tried.
    """

    name: str = "repair"
    tolerance: Tolerance = thresholds.REQUIRED
    headroom: float = 1.5
    ample: float = 12.0
    most_retreats: int = 2
    least_saving: float = 0.05
    may_skip: bool = True

    def verdict(self, trial: Trial) -> Verdict:
        """That of the worst output."""
        return next(iter(trial.verdicts), _NO_ERROR)

    def may_fall_short(self, first: Trial) -> bool:
        """A layer that a rule or a qconfig has quantized stays so, and then the user gets only a warning."""
        requests = (first.program.requests[decision.name] for decision in first.program.plan.quantized())
        return any(request.origin is not Origin.AUTOMATIC for request in requests)

    def failure(self, verdict: Verdict) -> JitquantError:
        return VerificationError(
            f"Even with every layer in float, {verdict}: the model is too sensitive to the order of float "
            "operations. With repair=False (--no-repair) it is quantized all the same."
        )

    def all_in_float(self, summary: str) -> str:
        return f"No layer can be quantized within the tolerance, so all stay in float: {summary}."


class Budget(Goal):
    """The user's ``min_sqnr`` and ``max_drop``, at the least cost."""

    def __init__(self, first: Trial, options: Options) -> None:
        tolerance = thresholds.REQUIRED if options.min_sqnr is None else Tolerance(options.min_sqnr)
        super().__init__(
            "the accuracy budget",
            tolerance,
            0.0,
            -math.inf,
            most_retreats=8,
            least_saving=0.0,
            may_skip=False,
        )
        self.options, validator = options, first.validator
        if options.min_sqnr is not None:
            outputs = errors_between(validator.methods, validator.expected, validator.expected).values()
            if not any(output.is_float and output.noise.signal for output in outputs):
                raise ConfigError(
                    "min_sqnr has nothing to measure: the model's outputs hold no floats, or only zeros. "
                    "Use evaluate and max_drop instead."
                )
        self.baseline = self._score(first.measured.to_module(share_weights=True))
        if math.isnan(self.baseline):
            raise ConfigError("evaluate gave NaN for the float model.")

    def verdict(self, trial: Trial) -> Verdict:
        found = [] if self.options.min_sqnr is None else judge.verdicts(trial.errors, self.tolerance)
        if (most := self.options.max_drop) is not None and all(verdict.is_met for verdict in found):
            with using_engine(target_of(trial.program).engine):
                drop = self.baseline - self._score(models.private_copy(trial.module))
            # The drop is taken to grow with the noise's power, which guides the search and decides nothing.
            margin = Noise(most, drop).sqnr if most > 0 < drop else math.inf if drop <= most else -math.inf
            found.append(Verdict("the score", margin, f"a drop of {drop:.4g}"))
        return min(found, key=lambda verdict: verdict.margin, default=_NO_ERROR)

    def _score(self, model: ScriptModule) -> float:
        if self.options.evaluate is None:
            return 0.0
        with inference(model):
            score = self.options.evaluate(accept_any_device(model, introspection.method_names(model)))
        try:
            return float(score)
        except (TypeError, ValueError, RuntimeError):
            raise ConfigError(f"evaluate must return one number, not a {type(score).__name__}.") from None

    def may_fall_short(self, first: Trial) -> bool:
        return False

    def failure(self, verdict: Verdict) -> JitquantError:
        limits = {"min_sqnr": self.options.min_sqnr, "max_drop": self.options.max_drop}
        budget = " and ".join(f"{name}={limit}" for name, limit in limits.items() if limit is not None)
        return BudgetError(
            f"The budget cannot be met: with every layer that may be changed in float, {verdict}, against "
            f"{budget}. Loosen the budget, or the configuration."
        )

    def all_in_float(self, summary: str) -> str:
        return "The budget cannot be met with any layer quantized, so all of them stay in float."


def goal_for(first: Trial, options: Options) -> Goal | None:
    """A budget, or fewer bits, says what accuracy the user wants, and then there is no repair."""
    if options.has_budget:
        return Budget(first, options)
    return Goal() if options.repair and options.weight_bits == 8 else None


# With 4-bit weights, a layer gets 8 bits if its error is this many times the median, up to a share of the
# weights.
_OUTLIER_ERROR, _MAX_AT_8_BITS = 1.5, 0.04


def within_size(
    steps: Iterable[Step], choices: Choices, errors: Iterable[float], weights: int
) -> list[tuple[Step, float]]:
    """The goal for 4-bit weights, which needs no trial. Gives each step with its error over the median.

    A choice's cost is its number of 8-bit weights, and its noise is its error times its number of weights.
    """
    typical, room, taken = statistics.median(errors), _MAX_AT_8_BITS * weights, []
    for step in steps:
        error = choices[step.layers][0].noise / step.choice.cost
        if error > _OUTLIER_ERROR * typical > 0 and step.choice.cost <= room:
            room -= step.choice.cost
            taken.append((step, error / typical))
    return taken
