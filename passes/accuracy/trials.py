"""Measures a layer's rounding error on synthetic rows, so that a change is kept only if it helps."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..backend.rows import is_centred, rounded_by_magnitude
from ..ir import Node
from ..program import Program
from ..quant.evidence import operand_key, result_key
from ..quant.limits import WEIGHT_LIMIT, pair_bound
from ..quant.qparams import LEVELS
from ..quant.request import Scheme

FEWEST_ROWS = 16
TINY = 1e-30
_SAMPLED_OUTPUTS = 128


@dataclass(frozen=True)
class LayerTrial:
    """``rows`` are (row, group, input channel, tap), and ``weight`` is (output, group, input channel, tap).

    ``limits`` is the one range of the input, or None if each row has its own.
    """

    rows: Tensor
    weight: Tensor
    limits: tuple[float, float] | None
    is_centred: bool

    @classmethod
    def of(cls, layer: Node, program: Program) -> "LayerTrial | None":
        """None unless calibration saw enough of the layer's rows."""
        rows, key = program.evidence.rows.get(layer.name), operand_key(layer.name, 0)
        if rows is None or len(rows) < FEWEST_ROWS or key not in program.evidence.profiles:
            return None
        weight = _grouped(layer, layer.const("weight").detach())
        weight = weight[:: max(1, len(weight) // _SAMPLED_OUTPUTS)].float()
        request, seen = program.requests[layer.name], program.evidence.observations.get(key)
        limits = None
        if request.scheme is Scheme.STATIC:
            is_ranged = seen is not None and seen.finite and seen.dtype is not None
            limits = seen.qparams.limits if seen and is_ranged else program.evidence.profiles[key].limits
        return cls(rows.view(-1, *weight.shape[1:]), weight, limits, is_centred(layer.inputs[0]))

    def error(self, factor: Tensor | None = None, limits: tuple[float, float] | None = None) -> float:
        """The result's noise over its power, if the input is divided by ``factor`` and has ``limits``."""
        gain = torch.ones(()) if factor is None else factor.view(*self.weight.shape[1:3], 1)
        exact = products(self.rows, self.weight)
        rounded = products(self._rounded_rows(self.rows / gain, limits), _rounded_weight(self.weight * gain))
        if self.limits is None:
            return noise_share(exact, rounded)
        # The mean error is for the bias to cancel.
        return float((rounded - exact).var(0).sum() / exact.var(0).sum().clamp(min=TINY))

    def _rounded_rows(self, rows: Tensor, limits: tuple[float, float] | None) -> Tensor:
        flat = rows.flatten(1)
        if self.limits is not None:
            low, high = map(torch.tensor, limits or self.limits)
        elif self.is_centred:
            return rounded_by_magnitude(flat, TINY).view_as(rows)
        else:
            low, high = flat.amin(1, keepdim=True).clamp(max=0), flat.amax(1, keepdim=True).clamp(min=0)
        step = (high - low).clamp(min=TINY) / LEVELS
        return ((flat.clamp(low, high) / step).round() * step).view_as(rows)


def mean_error(layer: Node, weight_error: Tensor, program: Program) -> Tensor | None:
    """What an error in the weight adds to each output channel, on average over its rows."""
    rows = program.evidence.rows.get(layer.name)
    if rows is None or len(rows) < FEWEST_ROWS:
        return None
    error = _grouped(layer, weight_error).float()
    return (error * rows.mean(0).view(error.shape[1:])).sum((2, 3)).t().flatten()


def correlation_gain(layer: Node, program: Program) -> float:
    """The power of a linear layer's product, over what it would be if its input's channels were uncorrelated.

    Those of synthetic rows are. Rounding noise is the same either way, but what it is held against is not.
    """
    profiles, weight = program.evidence.profiles, layer.const("weight").detach().float()
    given, result = profiles[operand_key(layer.name, 0)], profiles.get(result_key(layer.name))
    if result is None or len(result.mean) != len(weight):
        return 1.0
    steady = (weight @ given.mean).square().sum() + TINY
    uncorrelated = torch.linalg.vector_norm(weight, dim=0).square() @ given.variance
    return float((steady + result.variance.sum()) / (steady + uncorrelated))


def products(rows: Tensor, weight: Tensor) -> Tensor:
    return torch.einsum("rgk,ogk->rgo", rows.flatten(2), weight.flatten(2)).flatten(1)


def noise_share(exact: Tensor, rounded: Tensor) -> float:
    """The mean over rows of noise over power. A row's own mean is no signal: softmax and norms drop it."""
    signal = exact - exact.mean(1, keepdim=True) if exact.shape[1] > 1 else exact
    power = signal.square().sum(1)
    # A row whose few results happen to be near zero must not decide alone.
    return float(((rounded - exact).square().sum(1) / power.clamp(min=power.median() / 8 + TINY)).mean())


def _grouped(layer: Node, weight: Tensor) -> Tensor:
    groups = layer.const("groups") if layer.has_arg("groups") else 1
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1).transpose(0, 1)


def _rounded_weight(weight: Tensor) -> Tensor:
    flat = weight.flatten(0, 1)
    step = (pair_bound(flat) / WEIGHT_LIMIT).clamp(min=TINY).view(-1, 1, 1)
    return ((flat / step).round() * step).view_as(weight)
