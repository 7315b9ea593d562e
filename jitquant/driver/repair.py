"""Eases the layers that make a result's outputs unsound, at the least cost in speed.

Estimates say which steps to take. Only the real result, run on samples, says whether they were enough.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tqdm.auto import tqdm

from ..passes import Program, pipelines, run
from ..passes.backend.packing import using_engine
from ..passes.errors import VerificationError
from ..passes.ir import Node
from ..passes.ops import table
from ..passes.quant.request import Origin, Request
from ..passes.reasons import Reason
from ..runtime.soundness import Verdict
from ..runtime.validation_set import spread
from . import easing, harm, safety_net, stages
from .easing import Step
from .ladders import EXACT, Prices, free_layers, measured_ladders
from .safety_net import SafetyNet

# In decibels over the floor. Other data may do a little worse than the samples, so repair aims past the
# floor at any cost. Cheap steps go on until a result is as good as one that needs no repair.
_AIM, _AMPLE = 1.5, 12.0
# What a repair that falls short must gain to be kept, in decibels.
_WORTHWHILE = 1.0
_MOST_TRIALS, _MOST_RETREATS = 4, 2
_LEAST_HARM = 1e-30
_NOTABLE_SLOWDOWN = 1.05


@dataclass(frozen=True)
class Repair:
    """The new request of each eased layer, and a ``summary`` for the plan. It is plain data.

    ``margin`` is that of the worst output before.
    """

    eased: dict[str, Request] = field(default_factory=dict)
    summary: str = ""
    margin: float = math.inf


@dataclass(frozen=True)
class Draft:
    """A program before its schemes were chosen, after that, and with its plan."""

    unchosen: Program
    chosen: Program
    planned: Program

    def has_free_layers(self) -> bool:
        return bool(free_layers(self.chosen, self.planned.plan))

    def has_users_layers(self) -> bool:
        """Whether a rule or a qconfig has anything quantized."""
        requests = (self.planned.requests[decision.name] for decision in self.planned.plan.quantized())
        return any(request.origin in (Origin.RULE, Origin.QCONFIG) for request in requests)

    def with_eased(self, eased: dict[str, Request]) -> Program:
        """The program with each layer pinned as a recipe would pin it, which can then replay it exactly.

        Its schemes are yet to be chosen.
        """
        program = self.unchosen.copy()
        for name, node in self.chosen.named_nodes().items():
            request, entry = self.chosen.requests.get(name), table.lookup(node)
            if request and request.is_automatic and entry and entry.weights and not entry.refusal(node):
                new = eased.get(name, request)
                program.requests[name] = replace(
                    program.requests[name],
                    precision=new.precision,
                    weight_format=new.weight_format,
                    reason=new.reason,
                    origin=Origin.RULE,
                )
        return program


def find_repair(draft: Draft, net: SafetyNet, outputs: list[Any] | None, progress: bool) -> Repair:
    """What to ease, if anything. ``outputs`` are those of the draft's result, if it has been built."""
    if not net.samples or (draft.has_users_layers() and not draft.has_free_layers()):
        return Repair()
    before = net.verdicts(_outputs(draft.planned.copy(), net) if outputs is None else outputs)
    if not before or before[0].margin >= 0:
        return Repair()
    if not draft.has_free_layers():
        raise _beyond_repair(before[0])
    with tqdm(desc="repairing", unit=" trials", leave=False, disable=None if progress else True) as bar:
        return _Search(draft, net, before, bar).best()


def _beyond_repair(verdict: Verdict) -> VerificationError:
    return VerificationError(
        f"Even with every layer in float, {verdict}: the model is too sensitive to the order of float "
        "operations. With repair=False (--no-repair) it is quantized all the same."
    )


def _outputs(planned: Program, net: SafetyNet) -> list[Any]:
    assert planned.target is not None
    with using_engine(planned.target.engine):
        return safety_net.outputs(stages.finish(planned), net.samples)


class _Search:
    def __init__(self, draft: Draft, net: SafetyNet, before: Sequence[Verdict], bar: Any) -> None:
        self.draft, self.net, self.before, self.bar = draft, net, before, bar
        self.layers = draft.chosen.named_nodes()
        self.samples = safety_net.shortened(
            draft.chosen, safety_net.replayable(draft.chosen, spread(net.samples, harm.SAMPLES))
        )
        present = self.survey(draft.planned)
        self.harm, self.time = (
            sum(present.values()) or _LEAST_HARM,
            Prices(draft.chosen, draft.planned.plan).total,
        )
        self.ladders = measured_ladders(draft.chosen, draft.planned.plan, present, self.survey)
        self.steps = list(easing.steps(self.ladders, self.harm, self.time))
        # A result with nothing quantized is not what the user came for, so that is the last resort.
        self.estimated = len(self.steps) - bool(self.steps and self.floats_all(self.steps))
        # A layer may do harm that no estimate shows, so the last steps leave every free layer in float.
        self.steps += easing.remaining_steps(self.ladders, self.steps, self.harm, self.time)

    def survey(self, planned: Program) -> harm.Harms:
        harms = harm.harms(planned, self.samples, self.before, self.net.logit_widths)
        self.bar.update()
        return harms

    def floats_all(self, steps: Sequence[Step]) -> bool:
        floats = {name for s in steps if s.rung.request.scheme in EXACT for name in s.ladder.layers}
        return all(d.name in floats for d in self.draft.planned.plan.quantized() if d.weight_bytes)

    def best(self) -> Repair:
        """The first result that is sound. If the user's rules allow none, the cheap steps if they help."""
        start = self.before[0]
        settled = self.harm - sum(ladder.rungs[0].harm for ladder in self.ladders)
        is_users = (
            self.draft.has_users_layers()
            and settled > 1e-6 * self.harm
            and self.expected_margin(settled, self.harm, start) < 0
        )
        cheap = self.cheap_count()
        count, verdict = 0, start
        tried = {0: start}
        for trial in range(0 if is_users else _MOST_TRIALS):
            if count == self.estimated:
                break
            is_last = trial == _MOST_TRIALS - 1
            count = self.estimated if is_last else max(cheap, self.enough(count, verdict, trial))
            verdict = tried[count] = self.try_out(count)
            if verdict.margin >= 0:
                return self.repair(*self.fewest(tried, cheap))
        for count in () if is_users else (len(self.steps) - 1, len(self.steps)):
            if count > max(tried):
                verdict = tried[count] = self.try_out(count)
                if verdict.margin >= 0:
                    return self.repair(*self.fewest(tried, cheap))
        if not self.draft.has_users_layers():
            raise _beyond_repair(verdict)
        verdict = tried.get(cheap) or self.try_out(cheap)
        if verdict.margin >= min(0, start.margin + _WORTHWHILE):
            return self.repair(cheap, verdict)
        return self.repair(0, start)

    def harm_after(self, count: int) -> float:
        return self.steps[count - 1].harm if count else self.harm

    def time_after(self, count: int) -> float:
        return self.steps[count - 1].time if count else self.time

    def expected_margin(self, harm: float, known_harm: float, known: Verdict) -> float:
        """The margin at an estimated harm, going by the one that was measured at another."""
        if not math.isfinite(known.margin):
            return -10 * math.log10(harm)
        return known.margin + 10 * math.log10(known_harm / harm)

    def cheap_count(self) -> int:
        """How many steps are worth their time, whether or not the floor needs them."""
        count = 0
        for index, step in enumerate(self.steps[: self.estimated]):
            if self.expected_margin(self.harm_after(index), self.harm, self.before[0]) >= _AMPLE:
                break
            # Of several layers that do like harm, the first gains least.
            gain = 10 * math.log10(self.harm_after(count) / step.harm)
            if easing.is_cheap(gain, step.time / self.time_after(count)):
                count = index + 1
        return count

    def enough(self, count: int, verdict: Verdict, misses: int) -> int:
        """How many steps should reach the aim, if ``count`` gave this verdict. Each miss raises the aim."""
        known, aim = self.harm_after(count), _AIM * 2**misses
        counts = range(count + 1, self.estimated + 1)
        return next(
            (n for n in counts if self.expected_margin(self.harm_after(n), known, verdict) >= aim), counts[-1]
        )

    def fewest(self, tried: dict[int, Verdict], cheap: int) -> tuple[int, Verdict]:
        """The sound trial, or one with fewer steps if it went far past the aim at a high price."""
        high = max(tried)
        low = max(cheap - 1, *(count for count in tried if count < high))
        for _ in range(_MOST_RETREATS):
            if high - low < 2 or tried[high].margin < 2 * _AIM:
                break
            if self.time_after(high) < _NOTABLE_SLOWDOWN * self.time_after(low + 1):
                break
            middle = (low + high) // 2
            tried[middle] = self.try_out(middle)
            low, high = (low, middle) if tried[middle].margin >= _AIM / 2 else (middle, high)
        return high, tried[high]

    def try_out(self, count: int) -> Verdict:
        program = self.draft.with_eased(self.eased(count))
        run(program, (*pipelines.CHOOSE, *pipelines.PLAN))
        verdicts = self.net.verdicts(_outputs(program, self.net))
        self.bar.update()
        return verdicts[0] if verdicts else Verdict(self.before[0].output, math.inf, "no error")

    def eased(self, count: int) -> dict[str, Request]:
        last_steps = {step.ladder.layers: step for step in self.steps[:count]}
        return {
            name: replace(step.rung.request, activation=None, reason=Reason.plain(self.reason(step)))
            for layers, step in last_steps.items()
            for name in layers
        }

    def reason(self, step: Step) -> str:
        first, layer = step.ladder.rungs[0], self.layers[step.ladder.layers[0]]
        share, cost = _percent(first.harm / self.harm), _percent((step.rung.time - first.time) / self.time)
        return (
            f"repair eased it from {_spelled(first.request, layer)}, where it made {share} of the outputs' "
            f"noise, for {cost} more time"
        )

    def repair(self, count: int, after: Verdict) -> Repair:
        start, eased = self.before[0], self.eased(count)
        if not eased:
            return Repair(margin=start.margin)
        schemes = Counter(_spelled(request, self.layers[name]) for name, request in eased.items())
        summary = (
            f"repair eased {', '.join(f'{n} layer(s) to {scheme}' for scheme, n in schemes.items())}, as "
            f"{start.output} had {start.figure}. Now {after}, and the layers take an estimated "
            f"{_percent(self.time_after(count) / self.time - 1)} more time"
        )
        return Repair(eased, summary, start.margin)


def _spelled(request: Request, layer: Node) -> str:
    """The name by which a rule asks for this."""
    return str(request.precision)


def _percent(share: float) -> str:
    if share < 0.001:
        return "under 0.1%"
    return f"{share:.0%}" if share >= 0.095 else f"{share:.1%}"
