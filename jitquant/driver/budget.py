"""Raises the precision of as few layers as it takes to meet the user's accuracy budget."""

import bisect
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from torch.jit import ScriptModule

from ..passes import Program, pipelines, run
from ..passes.backend.packing import using_engine
from ..passes.backend.reference_target import REFERENCE
from ..passes.bridge import introspection
from ..passes.choosing.candidates import higher_precisions
from ..passes.errors import BudgetError, ConfigError
from ..passes.measure.sensitivity import SWITCH, isolate
from ..passes.notices import notify
from ..passes.quant.request import Origin, Request, Scheme
from ..passes.reasons import Reason
from ..runtime.calls import Call, inference
from ..runtime.closeness import output_errors
from ..runtime.devices import taking_any_device
from ..runtime.validation_set import spread
from . import safety_net, stages

SAMPLES = 64
_RANKING_SAMPLES = 4
_MAX_REFINEMENTS = 24

Metric = Callable[[ScriptModule], float]


@dataclass(frozen=True)
class Budget:
    evaluate: Metric | None = None
    max_drop: float | None = None
    min_sqnr: float | None = None

    def __post_init__(self) -> None:
        has_neither = self.evaluate is None and self.max_drop is None
        has_both = callable(self.evaluate) and self.max_drop is not None
        if not (has_neither or has_both):
            raise ConfigError(
                "evaluate and max_drop go together: a function that gives a model's score, higher being "
                "better, and how far the score may fall."
            )
        for name, limit in (("max_drop", self.max_drop), ("min_sqnr", self.min_sqnr)):
            if limit is not None and not (isinstance(limit, int | float) and math.isfinite(limit)):
                raise ConfigError(f"{name} must be a finite number, not {limit!r}.")

    def __bool__(self) -> bool:
        return self.max_drop is not None or self.min_sqnr is not None

    def score(self, model: ScriptModule) -> float:
        if self.evaluate is None:
            return 0.0
        with inference(model):
            score = self.evaluate(taking_any_device(model, introspection.method_names(model)))
        try:
            return float(score)
        except (TypeError, ValueError, RuntimeError):
            raise ConfigError(f"evaluate must return one number, not a {type(score).__name__}.") from None


def meet_budget(program: Program, budget: Budget, samples: Sequence[Call]) -> None:
    """Edit the requests of a program whose schemes are chosen, but which is not yet planned."""
    judge = _Judge(program, budget, samples)
    if judge.holds({}):
        return
    ladders = _ladders(program, samples, judge)
    ranked = list(ladders)

    def first(count: int) -> dict[str, Request]:
        return {name: ladders[name][-1] for name in ranked[:count]}

    if not judge.holds(first(len(ranked))):
        raise BudgetError(
            f"The budget cannot be met: with every layer that may be changed in float, {judge.shortfall}. "
            "Loosen the budget, or the configuration."
        )
    enough = next(n for n in (2**power for power in range(32)) if n >= len(ranked) or judge.holds(first(n)))
    counts = range(enough // 2 + 1, min(enough, len(ranked)) + 1)
    count = counts[bisect.bisect_left(counts, True, hi=len(counts) - 1, key=lambda n: judge.holds(first(n)))]
    raised = _refine(first(count), ladders, judge)
    program.requests.update(raised)
    if len(raised) == len(ranked) and all(request.scheme is Scheme.FLOAT for request in raised.values()):
        notify("The budget cannot be met with any layer quantized, so all of them stay in float.")


def _ladders(program: Program, samples: Sequence[Call], judge: "_Judge") -> dict[str, list[Request]]:
    """The requests that each layer may climb through, the most harmful layer first.

    Under ``weight_bits``, no layer goes past 8 bits until all have reached them.
    """
    nodes, requests = program.named_nodes(), program.requests
    if program.options.weight_bits < 8:
        widened = {
            name: widen(each) for name, each in requests.items() if each.is_automatic and each.bits < 8
        }
        if judge.holds(widened):
            ranked = [name for name in rank_layers(program, samples) if name in widened]
            return {name: [requests[name], widened[name]] for name in ranked}
        requests.update({name: replace(each, origin=Origin.AUTOMATIC) for name, each in widened.items()})
        judge.verdicts.clear()
    return {
        name: [requests[name], *higher_precisions(nodes[name], widen(requests[name]), program)]
        for name in rank_layers(program, samples)
    }


def widen(present: Request) -> Request:
    return replace(
        present, weight_format=None, origin=Origin.RULE, reason=Reason("the accuracy budget needs it")
    )


def _refine(
    raised: dict[str, Request], ladders: dict[str, list[Request]], judge: "_Judge"
) -> dict[str, Request]:
    """Step each raised layer back down as far as the budget allows, the least sensitive first."""
    trials = [(name, rung) for name in reversed(raised) for rung in ladders[name][:-1]]
    settled: set[str] = set()
    for name, rung in trials[:_MAX_REFINEMENTS]:
        if name not in settled:
            trial = {**raised, name: rung}
            if rung is ladders[name][0]:
                del trial[name]
            if judge.holds(trial):
                raised = trial
                settled.add(name)
    return raised


def rank_layers(program: Program, samples: Sequence[Call]) -> list[str]:
    """The automatic layers, by how much error each alone causes at the outputs, most first."""
    samples = safety_net.replayable(program, spread(samples, _RANKING_SAMPLES))
    probe = program.copy()
    in_float = program.target is not None and program.target.simulates_in_float
    probe.target = replace(REFERENCE, simulates_in_float=in_float)
    run(probe, pipelines.PLAN)
    layers = [d for d in probe.plan.quantized() if d.weight_bytes and program.requests[d.name].is_automatic]
    isolate(probe, layers)
    run(probe, pipelines.SIMULATED)
    is_stateful, module = len(probe.used_state()) > 1, probe.to_module(share_weights=True)

    def outputs(active: int) -> list[object]:
        fresh = probe.to_module(share_weights=True) if is_stateful else module
        setattr(fresh, SWITCH, active)
        return safety_net.outputs(fresh, samples)

    def harm(active: int) -> float:
        """The sum of each output's noise over its own signal, so that a loud one does not hide the rest."""
        errors = output_errors(samples, expected, outputs(active)).values()
        return sum(error.noise / error.signal for error in errors)

    expected = outputs(-1)
    noise = {decision.name: harm(index) for index, decision in enumerate(layers)}
    return sorted(noise, key=lambda name: -noise[name])


class _Judge:
    """Builds the real result for a set of raised layers, and holds it against the budget."""

    def __init__(self, program: Program, budget: Budget, samples: Sequence[Call]) -> None:
        self.program, self.budget = program, budget
        self.samples = samples if budget.min_sqnr is not None else []
        self.expected = safety_net.outputs(program.to_module(share_weights=True), self.samples)
        if budget.min_sqnr is not None and not output_errors(self.samples, self.expected, self.expected):
            raise ConfigError(
                "min_sqnr has nothing to measure: the model's outputs hold no floats, or only zeros. "
                "Use evaluate and max_drop instead."
            )
        self.baseline = budget.score(program.to_module(share_weights=True))
        if math.isnan(self.baseline):
            raise ConfigError("evaluate gave NaN for the float model.")
        self.verdicts: dict[frozenset[Hashable], bool] = {}
        self.shortfall = ""

    def holds(self, raised: dict[str, Request]) -> bool:
        key = frozenset((name, r.precision, r.weight_format) for name, r in raised.items())
        if key not in self.verdicts:
            trial = self.program.copy()
            trial.requests.update(raised)
            run(trial, pipelines.PLAN)
            assert trial.target is not None
            with using_engine(trial.target.engine):
                self.shortfall = self._shortfall(stages.finish(trial), trial)
            self.verdicts[key] = not self.shortfall
        return self.verdicts[key]

    def _shortfall(self, result: ScriptModule, trial: Program) -> str:
        least, most = self.budget.min_sqnr, self.budget.max_drop
        if least is not None:
            outputs = safety_net.outputs(safety_net.float_copy(result, trial), self.samples)
            errors = output_errors(self.samples, self.expected, outputs)
            worst = min(errors, key=lambda name: errors[name].sqnr)
            if errors[worst].sqnr < least:
                return f"the SQNR is {errors[worst].sqnr:.1f} dB at {worst}, below min_sqnr={least}"
        if most is not None and not (drop := self.baseline - self.budget.score(result)) <= most:
            return f"the score drops by {drop:.4g}, more than max_drop={most}"
        return ""
