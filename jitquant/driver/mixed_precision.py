"""The mixed-precision search: raises the precision of as few layers as it takes to meet a goal.

Estimates of each layer's noise and cost put the possible steps in order. Only trials, which build the real
model and run it on samples, say how many of those steps are enough.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tqdm.auto import tqdm

from ..metrics import thresholds
from ..metrics.judge import Verdict
from ..metrics.output_error import errors_between
from ..passes import Program, pipelines, run
from ..passes.choosing import low_bits
from ..passes.ir import Node
from ..passes.log import logger, timed
from ..passes.notices import notify
from ..passes.program.runner import Dump
from ..passes.quant.request import Request
from ..passes.reasons import Reason
from . import goals, running, sharding, tradeoffs
from .goals import Goal
from .sensitivity import sensitivities
from .tradeoffs import EXACT, Choice, Step
from .trials import Trial
from .validator import Validator

_MAX_GUESSES = 4
# Each guess that falls short aims further past the goal, by a multiple of this many decibels.
_EXTRA_AIM = 1.5
# A step is cheap if it gains this many decibels for each percent that it adds to the time.
_CHEAP = 0.25
# A search that falls short must gain this many decibels for its result to be kept.
_WORTHWHILE = 1.0
_MIN_NOISE = 1e-30


@dataclass(frozen=True)
class _Raised:
    """The new request of each ``raised`` layer, as plain data. ``margin`` is that of the first trial."""

    raised: Mapping[str, Request] = field(default_factory=dict)
    summary: str = ""
    margin: float = math.inf


def first_trial(measured: Program, validator: Validator, dump: Dump | None) -> Trial:
    chosen = measured.copy()
    run(chosen, pipelines.CHOOSE, dump)
    if chosen.settings.weight_bits < 8:
        _raise_outliers_to_8_bits(chosen, _low_bit_errors(chosen, validator))
    return Trial.of(measured, chosen, validator, dump)


def _low_bit_errors(chosen: Program, validator: Validator) -> dict[Node, float]:
    """For each low-bit layer, the noise that it adds to the outputs for each of its weights."""
    layers = low_bits.linear_layers(chosen)
    if not (layers and validator.samples):
        return {}
    planned = chosen.copy()
    run(planned, pipelines.PLAN)
    outputs = errors_between(validator.methods, validator.expected, validator.expected)
    judged, samples = [Verdict(name, 0.0, "") for name in outputs], running.few(chosen, validator.samples)
    with timed("sensitivity analysis"):
        noises = sensitivities(planned, samples, judged, thresholds.REQUIRED, validator.logit_widths)
    return {
        layer: sum(noises[each.name] for each in siblings) / low_bits.weight_count(siblings)
        for siblings in low_bits.by_input(layers)
        for layer in siblings
    }


def _raise_outliers_to_8_bits(chosen: Program, errors: Mapping[Node, float]) -> None:
    choices = {}
    for layers in low_bits.by_input(errors):
        request, size = chosen.requests[layers[0].name], low_bits.weight_count(layers)
        noise = size * sum(errors[layer] for layer in layers) / len(layers)
        wide = replace(request, weight_format=None)
        choices[tuple(layer.name for layer in layers)] = Choice(request, noise, 0), Choice(wide, 0, size)
    if errors:
        steps = tradeoffs.steps(choices, 0, 0)
        for step, ratio in goals.within_size(
            steps, choices, errors.values(), low_bits.total_weight_count(chosen)
        ):
            reason = Reason("fewer cost it {:.1f} times the usual noise", (ratio,))
            low_bits.keep_8_bits(dict.fromkeys(step.layers, reason), chosen)


def search(first: Trial, goal: Goal, progress: bool, is_distributed: bool) -> Trial:
    """The trial that meets the goal, which may be the first."""
    outcome, winner = _own_search(first, goal, progress)
    if is_distributed:
        # All ranks must give one result, so the rank whose samples fared worst decides.
        shared = min(sharding.from_all_ranks(outcome), key=lambda each: (not each.raised, each.margin))
        outcome, winner = shared, winner if shared == outcome else None
    if not outcome.raised:
        return first
    if winner is None or first.dump is not None:
        winner = first.raising(outcome.raised, first.dump)
    winner.note_repair(outcome.summary)
    if not winner.program.plan.quantized():
        notify(goal.all_in_float(outcome.summary))
    return winner


def _own_search(first: Trial, goal: Goal, progress: bool) -> tuple[_Raised, Trial | None]:
    is_free = bool(tradeoffs.free_layers(first.chosen, first.program.plan))
    if not (first.validator.samples or isinstance(goal, goals.Budget)) or (
        goal.may_fall_short(first) and not is_free
    ):
        return _Raised(), None
    if (verdict := goal.verdict(first)).is_met:
        return _Raised(), None
    first.release()
    # This comes first, so that a higher precision never hides a broken kernel.
    validator = first.validator
    if unusable := validator.unusable(first.errors, first.program):
        validator.find_fault(first.program, unusable)
    else:
        validator.check_kernels(first.program, [verdict], running.few(first.program, validator.samples))
    if not is_free:
        raise goal.failure(verdict)
    with tqdm(desc="searching", unit=" trials", leave=False, disable=None if progress else True) as bar:
        return _Search(first, verdict, goal, bar).best()


class _Search:
    """A ``count`` is a number of steps, from the first on."""

    def __init__(self, first: Trial, verdict: Verdict, goal: Goal, bar: Any) -> None:
        self.first, self.goal, self.bar = first, goal, bar
        self.tried, self.passed = {0: verdict}, dict[int, Trial]()
        self.judged = first.validator.verdicts(first.errors, goal.tolerance)
        self.samples = running.few(first.chosen, first.validator.samples)
        present = self.analyze(first.program)
        self.noise = sum(present.values()) or _MIN_NOISE
        self.time = tradeoffs.Times(first.chosen, first.program.plan).total
        self.choices = tradeoffs.measured_choices(first.chosen, first.program.plan, present, self.analyze)
        self.steps = list(tradeoffs.steps(self.choices, self.noise, self.time, goal.may_skip))
        # A model with nothing quantized is not what the user came for, so that is the last resort.
        self.estimated = len(self.steps) - bool(self.steps and self.leaves_all_exact(self.steps))
        # A layer may add error that no estimate shows, so the last steps leave every free layer in float.
        self.steps += list(tradeoffs.steps_to_float(self.choices, self.steps, self.noise, self.time))

    def analyze(self, planned: Program) -> Mapping[str, float]:
        widths = self.first.validator.logit_widths
        with timed("sensitivity analysis"):
            noises = sensitivities(planned, self.samples, self.judged, self.goal.tolerance, widths)
        self.bar.update()
        return noises

    def leaves_all_exact(self, steps: Sequence[Step]) -> bool:
        exact = {name for step in steps if step.choice.request.scheme in EXACT for name in step.layers}
        return all(d.name in exact for d in self.first.program.plan.quantized() if d.weight_bytes)

    def best(self) -> tuple[_Raised, Trial | None]:
        """The fewest steps that meet the goal. If the user's rules prevent that, the cheap ones may help."""
        cheap, may_fall_short = self.cheap_count(), self.goal.may_fall_short(self.first)
        fixed = self.noise - sum(each[0].noise for each in self.choices.values())
        is_hopeless = may_fall_short and fixed > 1e-6 * self.noise and self.expected_margin(fixed, 0) < 0
        if not is_hopeless and self.climb(cheap):
            return self.outcome(self.retreat(cheap))
        if not may_fall_short:
            raise self.goal.failure(self.tried[max(self.tried)])
        return self.outcome(
            cheap if self.margin_at(cheap) >= min(0, self.tried[0].margin + _WORTHWHILE) else 0
        )

    def climb(self, cheap: int) -> bool:
        """Try ever more steps, until a trial meets the goal."""
        count = 0
        for misses in range(_MAX_GUESSES):
            if count < self.estimated:
                count = (
                    self.estimated if misses == _MAX_GUESSES - 1 else max(cheap, self.guess(count, misses))
                )
                if self.margin_at(count) >= 0:
                    return True
        return any(
            last > count and self.margin_at(last) >= 0 for last in (len(self.steps) - 1, len(self.steps))
        )

    def guess(self, count: int, misses: int) -> int:
        """How many steps should be enough, going by the trial of ``count`` steps."""
        aim, counts = self.goal.headroom + _EXTRA_AIM * (2**misses - 1), range(count + 1, self.estimated + 1)
        return next(
            (n for n in counts if self.expected_margin(self.noise_after(n), count) >= aim), counts[-1]
        )

    def retreat(self, cheap: int) -> int:
        """Bisect towards fewer steps, if the last trial went far past the goal at a high price."""
        high, headroom = max(self.tried), self.goal.headroom
        low = max(cheap - 1, *(count for count in self.tried if count < high))
        for _ in range(self.goal.most_retreats):
            if high - low < 2 or self.tried[high].margin < 2 * headroom:
                break
            if self.time_after(high) < (1 + self.goal.least_saving) * self.time_after(low + 1):
                break
            middle = (low + high) // 2
            low, high = (low, middle) if self.margin_at(middle) >= headroom / 2 else (middle, high)
            self.passed = {high: self.passed[high]}
        return high

    def cheap_count(self) -> int:
        """How many steps are worth their time, whether or not the goal needs them."""
        count = 0
        for index, step in enumerate(self.steps[: self.estimated]):
            if self.expected_margin(self.noise_after(index), 0) >= self.goal.ample:
                break
            # Of several layers with like noise, the first gains least.
            gain = 10 * math.log10(self.noise_after(count) / step.noise)
            if gain >= _CHEAP * 100 * (step.cost / self.time_after(count) - 1):
                count = index + 1
        return count

    def noise_after(self, count: int) -> float:
        return self.steps[count - 1].noise if count else self.noise

    def time_after(self, count: int) -> float:
        return self.steps[count - 1].cost if count else self.time

    def expected_margin(self, noise: float, tried: int) -> float:
        """The margin at an estimated noise, going by the one that a trial has measured."""
        if not math.isfinite(self.tried[tried].margin):
            return -10 * math.log10(noise)
        return self.tried[tried].margin + 10 * math.log10(self.noise_after(tried) / noise)

    def margin_at(self, count: int) -> float:
        if count not in self.tried:
            for earlier in self.passed.values() if self.first.is_large else ():
                earlier.release()
            with timed(f"trial of {count} steps"):
                trial = self.first.raising(self.raised(count))
                self.tried[count] = self.goal.verdict(trial)
            logger.info("after %d steps, %s", count, self.tried[count])
            self.passed |= {count: trial} if self.tried[count].is_met else {}
            self.bar.update()
        return self.tried[count].margin

    def raised(self, count: int) -> dict[str, Request]:
        raised: dict[str, Request] = {}
        for layers, choice in {step.layers: step.choice for step in self.steps[:count]}.items():
            old, new = self.choices[layers][0], choice.request
            before = old.request.precision if old.request.bits == 8 else f"{old.request.bits} bits"
            reason = Reason(
                f"{self.goal.name} raised it from {before}, where it made "
                "{:.1%} of the outputs' noise, for {:.1%} more time",
                (old.noise / self.noise, (choice.cost - old.cost) / self.time),
            )
            raised |= dict.fromkeys(
                layers, Request(new.precision, weight_format=new.weight_format, reason=reason)
            )
        return raised

    def outcome(self, count: int) -> tuple[_Raised, Trial | None]:
        start, raised = self.tried[0], self.raised(count)
        counts = Counter(request.precision for request in raised.values())
        layers = ", ".join(f"{n} layer(s) to {precision}" for precision, n in counts.items())
        summary = (
            f"{self.goal.name} raised {layers}, as {start.output} had {start.figure}. "
            f"Now {self.tried[count]}, and the layers take an estimated "
            f"{self.time_after(count) / self.time - 1:.1%} more time"
        )
        return _Raised(raised, summary, start.margin), self.passed.get(count)
