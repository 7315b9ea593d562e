"""Sensitivity analysis: estimates the noise that each layer adds to the outputs, by gradients.

An output is multiplied by random signs and summed. The square of what an error adds to that sum is, on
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

from ..metrics.judge import Verdict
from ..metrics.outputs import are_logits, leaves
from ..metrics.thresholds import Tolerance
from ..passes import Program, pipelines
from ..passes.measure import influence
from ..passes.measure.influence import InjectedError
from ..passes.notices import quiet
from ..passes.ops import table
from ..passes.program.runner import build
from ..passes.quant.plan import Plan
from ..runtime.call_sequences import CallSequence
from ..runtime.calls import Call
from . import diagnosis, running

# By op. One that is not there has none.
Noises = defaultdict[str, float]

_DRAWS = 2
# Autograd keeps every result of a run. With more values than this, ops are ranked by their own errors.
_MAX_VALUES = 2**29
# No gradient shows what an op does through a choice, such as of an expert. This share of its own error
# stands in for that.
_UNSEEN = 1e-3


def sensitivities(
    planned: Program,
    samples: Sequence[Call],
    judged: Sequence[Verdict],
    tolerance: Tolerance,
    logit_widths: Collection[int],
) -> Noises:
    """By quantized layer, its noise in the ``judged`` outputs over what the tolerance allows them."""
    program = planned.copy()
    program.settings = replace(program.settings, skipped=program.settings.skipped | {"compensate_rounding"})
    _quantize_at_readers(program)
    analysis = _Analysis(program, judged, tolerance, logit_widths)
    steps = max((len(call.steps) for call in samples if isinstance(call, CallSequence)), default=1)
    if steps * sum(each.elements for each in program.statistics.shapes.values()) <= _MAX_VALUES:
        try:
            # One NaN in the model's outputs spoils every gradient.
            if any((by_op := analysis.by_gradients(samples)).values()):
                return _by_layer(by_op, planned.plan)
        except (RuntimeError, torch.jit.Error, UserWarning):
            pass  # The model has an op with no derivative, or overwrites what autograd needs.
    errors = diagnosis.own_errors(program, samples).items()
    shares = {
        name: error.noise / error.signal
        for name, error in errors
        if error.signal and math.isfinite(error.noise)
    }
    return _by_layer(
        defaultdict(float, {name: analysis.gain * share for name, share in shares.items()}), planned.plan
    )


def _quantize_at_readers(program: Program) -> None:
    """Have the layers that can give floats do so. Only their readers need quantized results."""
    assert program.target is not None
    nodes = program.named_nodes()
    for decision in program.plan.quantized():
        kernel = program.target.kernels.get((table.describe(nodes[decision.name]).name, decision.scheme))
        if decision.weight_bytes and kernel is not None and kernel.float_output:
            decision.output = None


def _by_layer(by_op: Noises, plan: Plan) -> Noises:
    """An op without weights is in 8 bits because the layers before it are, so its noise is theirs."""
    by_layer: Noises = defaultdict(float)
    producers: dict[str | None, list[str]] = {}
    for decision in plan.quantized():
        before = {layer for tensor in decision.inputs for layer in producers.get(tensor, ())}
        layers = [decision.name] if decision.weight_bytes or not before else sorted(before)
        producers.setdefault(decision.output, layers)
        for layer in layers:
            by_layer[layer] += by_op[decision.name] / len(layers)
    return by_layer


class _Analysis:
    def __init__(
        self, program: Program, judged: Sequence[Verdict], tolerance: Tolerance, logit_widths: Collection[int]
    ) -> None:
        self.program, self.tolerance, self.logit_widths = program, tolerance, logit_widths
        self.last_ops = influence.last_ops(program)
        self.margins = {verdict.output: verdict.margin for verdict in judged}
        # An output's share of noise, times this gain, is 1 at the tolerance.
        self.gain = float(10 ** (tolerance.sqnr / 10))
        self.generator = torch.Generator().manual_seed(0)

    def by_gradients(self, samples: Sequence[Call]) -> Noises:
        module = build(self.program, pipelines.INFLUENCES)
        total: Noises = defaultdict(float)
        with running.seeded(), quiet(), torch.inference_mode(False), torch.enable_grad():
            # For a custom op with no derivative, autograd only warns, and goes on with none.
            warnings.filterwarnings("error", ".*an autograd kernel was not registered")
            for call in samples:
                for name, noise in self.of_sample(module, call):
                    total[name] += noise / len(samples) if math.isfinite(noise) else 0.0
        return total

    def of_sample(self, module: ScriptModule, call: Call) -> Iterator[tuple[str, float]]:
        with torch.jit.optimized_execution(False):
            result = call.invoke(module)
        injected = influence.drain_injected_errors(module, self.program.plan)
        outputs = self.differentiable(call.method, leaves(call.method, result, detach=False), injected)
        if not (outputs and injected):
            yield from ((each.name, self.gain * each.own_error) for each in injected)
            return
        gains, tensors = [error.gain for error in injected], [output for _, output in outputs]
        for _ in range(_DRAWS):
            weights = [self.draw(name, output.detach()) for name, output in outputs]
            gradients = torch.autograd.grad(tensors, gains, weights, retain_graph=True, allow_unused=True)
            for error, gradient in zip(injected, gradients, strict=True):
                noise = _UNSEEN * self.gain * error.own_error if gradient is None else _power(gradient)
                yield error.name, noise / _DRAWS

    def differentiable(
        self, method: str, outputs: dict[str, Tensor], injected: list[InjectedError]
    ) -> list[tuple[str, Tensor]]:
        """The outputs to differentiate, by name. The last ops' results stand in for failed labels."""
        chosen = [(name, x) for name, x in outputs.items() if name in self.margins and x.requires_grad]
        failed = {name for name, margin in self.margins.items() if margin < 0 and name.startswith(method)}
        if failed - {name for name, _ in chosen}:
            chosen += [("", each.result) for each in injected if each.name in self.last_ops]
        return [(name, output) for name, output in chosen if output.requires_grad and output.numel()]

    def draw(self, name: str, output: Tensor) -> Tensor:
        """Random weights under which noise that is just at the tolerance adds 1 to the sum's mean square."""
        finite = output.isfinite()
        signal = float(torch.linalg.vector_norm(output.where(finite, 0), dtype=torch.float64))
        weights = self.signs(output) * (math.sqrt(self.gain) / signal if signal else 0.0)
        if are_logits(name, output, self.logit_widths) and (
            most_kl := self.tolerance.most_kl(output.shape[-1])
        ):
            # A small KL divergence is half the variance of the logits' errors, weighted by their
            # probabilities.
            chances = output.float().softmax(-1).nan_to_num(0.0)
            spread = chances.sqrt() * self.signs(output)
            allowed = 2 * most_kl * output.numel() / output.shape[-1]
            weights += (spread - chances * spread.sum(-1, keepdim=True)) / math.sqrt(allowed)
        return (weights * finite).to(output.dtype)

    def signs(self, like: Tensor) -> Tensor:
        return torch.randint(2, like.shape, generator=self.generator, dtype=torch.float32).mul_(2).sub_(1)


def _power(gradients: Tensor) -> float:
    """The mean square of the gradients' sum. One draw tells it only roughly, and the sum of their squares
    closely but only if the rows' errors are independent, so this is the mean of the two."""
    gradients = gradients.double()
    return float(gradients.sum().square() + gradients.square().sum()) / 2
