"""Estimates the noise that each layer adds to the outputs, from a few runs forwards and backwards.

An output is multiplied by random numbers and summed. The square of what an error adds to that sum is, on
average, the noise that it adds to the output, and one backward pass gives it for every op at once.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.jit import ScriptModule

from ..passes import Program, pipelines, run
from ..passes.measure import influence
from ..passes.measure.influence import Rounding
from ..passes.notices import quiet
from ..passes.ops import table
from ..passes.quant.plan import Plan
from ..runtime import closeness
from ..runtime.calls import Call
from ..runtime.divergence import are_logits
from ..runtime.runs import Run
from ..runtime.soundness import FLOOR_SQNR, Verdict, floor_kl

# By op. One that is not there has none.
Harms = defaultdict[str, float]

SAMPLES = 4
_DRAWS = 2
# Autograd keeps every result of a run. With more values than this, ops are ranked by their own errors.
_MOST_VALUES = 2**29
# No gradient shows what an op does through a choice, such as of an expert. This share of its own error
# stands in for that.
_UNSEEN = 1e-3


def harms(
    planned: Program, samples: Sequence[Call], judged: Sequence[Verdict], logit_widths: Collection[int]
) -> Harms:
    """By quantized layer, its noise in the ``judged`` outputs over what the floor allows them."""
    program = planned.copy()
    program.options = replace(program.options, skipped=program.options.skipped | {"compensate_rounding"})
    _round_at_readers(program)
    last_ops = influence.last_ops(program)
    run(program, pipelines.INFLUENCES)
    survey = _Survey(program, judged, logit_widths, last_ops)
    steps = max((len(call.steps) for call in samples if isinstance(call, Run)), default=1)
    if steps * sum(each.elements for each in program.statistics.runs.values()) <= _MOST_VALUES:
        try:
            # One NaN in the model's outputs spoils every gradient.
            if any((by_op := survey.by_gradients(samples)).values()):
                return _by_layer(by_op, planned.plan)
        except (RuntimeError, torch.jit.Error, UserWarning):
            pass  # The model has an op with no derivative, or overwrites what autograd needs.
    return _by_layer(survey.by_own_errors(samples), planned.plan)


def _round_at_readers(program: Program) -> None:
    """Have the layers that can give floats do so. Their results are rounded only for their readers' sake."""
    assert program.target is not None
    nodes = program.named_nodes()
    for decision in program.plan.quantized():
        kernel = program.target.kernels.get((table.describe(nodes[decision.name]).name, decision.scheme))
        if decision.weight_bytes and kernel is not None and kernel.float_output:
            decision.output = None


def _by_layer(by_op: Harms, plan: Plan) -> Harms:
    """An op without weights is in 8 bits because the layers before it are, so its harm is theirs."""
    by_layer: Harms = defaultdict(float)
    makers: dict[str | None, list[str]] = {}
    for decision in plan.quantized():
        before = {layer for site in decision.inputs for layer in makers.get(site, ())}
        layers = [decision.name] if decision.weight_bytes or not before else sorted(before)
        makers.setdefault(decision.output, layers)
        for layer in layers:
            by_layer[layer] += by_op[decision.name] / len(layers)
    return by_layer


class _Survey:
    def __init__(
        self, program: Program, judged: Sequence[Verdict], logit_widths: Collection[int], last_ops: set[str]
    ) -> None:
        self.program, self.logit_widths, self.last_ops = program, logit_widths, last_ops
        self.margins = {verdict.output: verdict.margin for verdict in judged}
        self.generator = torch.Generator().manual_seed(0)

    def by_gradients(self, samples: Sequence[Call]) -> Harms:
        module = self.program.to_module(share_weights=True)
        total: Harms = defaultdict(float)
        with torch.random.fork_rng(devices=[]), quiet(), torch.inference_mode(False), torch.enable_grad():
            # For a custom op with no derivative, autograd only warns, and goes on with none.
            warnings.filterwarnings("error", ".*an autograd kernel was not registered")
            torch.default_generator.manual_seed(0)
            for call in samples:
                for name, harm in self.of_sample(module, call):
                    total[name] += harm / len(samples) if math.isfinite(harm) else 0.0
        return total

    def by_own_errors(self, samples: Sequence[Call]) -> Harms:
        module = self.program.to_module(share_weights=True)
        influence.measure_own_errors_only(module)
        total: Harms = defaultdict(float)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            for call in samples:
                call.on(module)
                for rounding in influence.drain_roundings(module, self.program.plan):
                    total[rounding.name] += _over_floor(rounding.own_error) / len(samples)
        return total

    def of_sample(self, module: ScriptModule, call: Call) -> Iterator[tuple[str, float]]:
        with torch.jit.optimized_execution(False):
            result = call.invoke(module)
        roundings = influence.drain_roundings(module, self.program.plan)
        outputs = self.differentiable(
            call.method, closeness.leaves(call.method, result, detach=False), roundings
        )
        if not (outputs and roundings):
            yield from ((each.name, _over_floor(each.own_error)) for each in roundings)
            return
        gains = [rounding.gain for rounding in roundings]
        for _ in range(_DRAWS):
            weights = [self.draw(output.detach()) for output in outputs]
            slopes = torch.autograd.grad(outputs, gains, weights, retain_graph=True, allow_unused=True)
            for rounding, slope in zip(roundings, slopes, strict=True):
                harm = _UNSEEN * _over_floor(rounding.own_error) if slope is None else _power(slope)
                yield rounding.name, harm / _DRAWS

    def differentiable(
        self, method: str, outputs: dict[str, Tensor], roundings: list[Rounding]
    ) -> list[Tensor]:
        """The outputs to differentiate. The last ops' results stand in for labels that are not sound."""
        judged = {name: output for name, output in outputs.items() if name in self.margins}
        chosen = [output for output in judged.values() if output.requires_grad]
        if any(
            margin < 0 and not (name in judged and judged[name].requires_grad)
            for name, margin in self.margins.items()
            if name.startswith(method)
        ):
            chosen += [each.result for each in roundings if each.name in self.last_ops]
        return [output for output in chosen if output.requires_grad and output.numel()]

    def draw(self, output: Tensor) -> Tensor:
        """Random weights under which noise that is just at the floor adds 1 to the sum's mean square."""
        finite = output.isfinite()
        signal = float(torch.linalg.vector_norm(output.where(finite, 0), dtype=torch.float64))
        weights = self.signs(output) * (math.sqrt(_over_floor(1.0)) / signal if signal else 0.0)
        if are_logits(output, self.logit_widths):
            # A small KL divergence is half the variance of the logits' errors, weighted by their chances.
            chances = output.float().softmax(-1).nan_to_num(0.0)
            spread = chances.sqrt() * self.signs(output)
            allowed = 2 * floor_kl(output.shape[-1]) * output.numel() / output.shape[-1]
            weights += (spread - chances * spread.sum(-1, keepdim=True)) / math.sqrt(allowed)
        return (weights * finite).to(output.dtype)

    def signs(self, like: Tensor) -> Tensor:
        return torch.randint(2, like.shape, generator=self.generator, dtype=torch.float32).mul_(2).sub_(1)


def _over_floor(noise_share: float) -> float:
    return float(noise_share * 10 ** (FLOOR_SQNR / 10))


def _power(slopes: Tensor) -> float:
    """The mean square of the slopes' sum. One draw tells it only roughly, and the sum of their squares
    closely but only if the rows' errors are independent, so this is the mean of the two."""
    slopes = slopes.double()
    return float(slopes.sum().square() + slopes.square().sum()) / 2
