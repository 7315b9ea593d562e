"""Estimates the error that quantization gives one layer, from its weight and the statistics of its input.

Every pass gets a layer's error from here. ``ExpectedError`` is the closed form, which takes the noise
to be uniform. ``SimulatedError`` quantizes synthetic rows, and so also sees clipping, scales per row and
rotation. Neither knows what later layers make of the error; that is the search's sensitivity analysis.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .backend.per_row import is_centred, rounded_by_magnitude
from .ir import Node
from .ir.data import identity
from .ops import channel_axes, geometry, table
from .program import Program
from .quant.formats import INT8, WeightFormat
from .quant.precision import Scheme
from .quant.qparams import QMAX
from .quant.rotation import RotatedWeight, Rotation
from .quant.statistics import ChannelStats, operand_key
from .quant.weight_limits import WEIGHT_LIMIT, pair_bound
from .quant.weights import GroupedWeight

Limits = tuple[float, float]

TINY = 1e-30
_MIN_ROWS = 16
# A sample of the output channels tells as much about the noise as all of them.
_SIMULATED_OUTPUTS, _PEAK_OUTPUTS = 128, 256
# The bound on pairs of weights lowers their largest integer from 127 to about this.
_EFFECTIVE_WEIGHT_LIMIT = 100


def decibels(signal: Tensor, noise: Tensor) -> float:
    return 10 * math.log10(signal / noise) if signal > 0 and noise > 0 else math.inf


@dataclass(frozen=True)
class ExpectedError:
    """Each power is per output channel. ``weight`` is (output, group, input channel, tap)."""

    weight: Tensor
    stats: ChannelStats

    @classmethod
    def of(cls, layer: Node, program: Program) -> "ExpectedError | None":
        stats = program.statistics.channel_stats.get(operand_key(layer.name, 0))
        if stats is None or table.describe(layer).refusal(layer):
            return None
        return cls(_grouped(layer, channel_axes.by_output_channel(layer)), stats)

    def sampled(self) -> "ExpectedError":
        return ExpectedError(self.weight[:: max(1, len(self.weight) // _PEAK_OUTPUTS)].float(), self.stats)

    @functools.cached_property
    def _energy(self) -> Tensor:
        return self.weight.float().square().sum(3)

    @functools.cached_property
    def peaks(self) -> Tensor:
        """The largest weight for each output, and each input channel of all groups."""
        return self.weight.abs().amax(3).flatten(1)

    def output_power(self, input_power: Tensor) -> Tensor:
        """What uncorrelated input channels of these powers give each output channel."""
        return torch.einsum("ogi,gi->og", self._energy, input_power.view(self._energy.shape[1:])).flatten()

    def input_noise(self, limits: Limits) -> Tensor:
        """The power of each input channel's quantization noise, under one range for all."""
        return torch.full_like(self.stats.power, ((limits[1] - limits[0]) / QMAX) ** 2 / 12)

    def relative_noise(self, factor: Tensor, headroom: float) -> float:
        """The noise of input and weight over the result's power, if the input is divided by ``factor``."""
        widest = headroom * float((self.stats.magnitude / factor).max())
        noise = self.output_power(self.input_noise((0, widest)) * factor.square()).sum()
        # A depthwise weight has a scale for each input channel, which absorbs the factor.
        if self.weight.shape[2] > 1:
            weight_noise = ((self.peaks * factor).amax(1) / _EFFECTIVE_WEIGHT_LIMIT).square().sum() / 12
            noise += weight_noise * self.weight.shape[3] * (self.stats.power / factor.square()).sum()
        return float(noise / self.output_power(self.stats.power).sum().clamp(min=TINY))


def static_input_sqnr(layer: Node, program: Program) -> float:
    """The SQNR of a layer's result if its input has one range, from the least to the greatest value."""
    if (error := ExpectedError.of(layer, program)) is None:
        return math.inf
    powers = error.stats.power, error.input_noise(error.stats.limits)
    return decibels(*(error.output_power(power).sum() for power in powers))


@dataclass(frozen=True)
class SimulatedError:
    """``rows`` are (row, group, input channel, tap), and ``weight`` is (output, group, input channel, tap).

    Attributes:
        limits: The one range of the input, or None if each row has its own.
        is_symmetric: A row's own range is symmetric about zero.
        corrected_mean: The input's mean if bias correction will cancel its effect, and otherwise zeros.
        is_embedding: The weight is also an embedding table, whose own error counts too.
    """

    rows: Tensor
    weight: Tensor
    format: WeightFormat
    limits: Limits | None
    is_symmetric: bool
    corrected_mean: Tensor
    is_embedding: bool

    @classmethod
    def of(cls, ops: Sequence[Node], program: Program) -> "SimulatedError | None":
        """For ops that are quantized alike, stacked as one. None unless calibration saw enough rows."""
        layers = [op for op in ops if op.name in program.statistics.rows]
        layers = [op for op in layers if operand_key(op.name, 0) in program.statistics.channel_stats]
        rows = [program.statistics.rows[layer.name] for layer in layers]
        if sum(map(len, rows)) < _MIN_ROWS:
            return None
        first, key = layers[0], operand_key(layers[0].name, 0)
        request, stats = program.requests[first.name], program.statistics.channel_stats[key]
        format = request.weight_format or INT8
        weight = _grouped(first, stacked_weight(layers))
        limits = None
        if request.scheme is Scheme.STATIC:
            limits = seen.qparams.limits if (seen := program.ranges.usable(key)) else stats.limits
        is_corrected = needs_bias_correction(first, format, program) and len(ops) == 1
        return cls(
            torch.cat(rows).view(-1, *weight.shape[1:]),
            weight[:: max(1, len(weight) // _SIMULATED_OUTPUTS)].float(),
            format,
            limits,
            is_centred(first.inputs[0]),
            stats.mean * is_corrected,
            any(table.describe(op).is_embedding for op in ops),
        )

    def relative_noise(self, factor: Tensor | None = None, limits: Limits | None = None) -> float:
        """The result's noise over its power, if the input is divided by ``factor`` and has ``limits``."""
        gain = torch.ones(()) if factor is None else factor.view(*self.weight.shape[1:3], 1)
        weight = (self.weight * gain).flatten(0, 1)
        scale = (pair_bound(weight) / WEIGHT_LIMIT).clamp(min=TINY).view(-1, 1, 1)
        weight = ((weight / scale).round() * scale).view_as(self.weight)
        actual = _matmul(self._quantized(self.rows / gain, limits), weight)
        if self.limits is None:
            return _mean_relative_noise(self._exact, actual)
        # The mean error is for the bias to cancel.
        return float((actual - self._exact).var(0).sum() / self._exact.var(0).sum().clamp(min=TINY))

    def rotated_relative_noise(self, rotation: Rotation) -> float:
        """The same for a linear layer that is quantized after this rotation."""
        rows, weight = self.rows.flatten(1), self.weight.flatten(1)
        top = min(WEIGHT_LIMIT, 2 ** (self.format.bits - 1) - 1)
        quantized = GroupedWeight.of(rotation.of_weight(weight), self.format, top)
        restored = RotatedWeight(quantized, rotation).dequantize()
        actual = rounded_by_magnitude(rotation.of_rows(rows), TINY) @ quantized.dequantize().t()
        noise = _mean_relative_noise(self._exact, actual - (restored - weight) @ self.corrected_mean)
        return noise + _mean_relative_noise(weight, restored) if self.is_embedding else noise

    @functools.cached_property
    def _exact(self) -> Tensor:
        return _matmul(self.rows, self.weight)

    def _quantized(self, rows: Tensor, limits: Limits | None) -> Tensor:
        flat = rows.flatten(1)
        if self.limits is not None:
            low, high = map(torch.tensor, limits or self.limits)
        elif self.is_symmetric:
            return rounded_by_magnitude(flat, TINY).view_as(rows)
        else:
            low, high = flat.amin(1, keepdim=True).clamp(max=0), flat.amax(1, keepdim=True).clamp(min=0)
        scale = (high - low).clamp(min=TINY) / QMAX
        return ((flat.clamp(low, high) / scale).round() * scale).view_as(rows)


def stacked_weight(layers: Sequence[Node]) -> Tensor:
    distinct = {identity(layer.const("weight")): layer.const("weight").detach() for layer in layers}
    weights = list(distinct.values())
    return torch.cat(weights) if len(weights) > 1 else weights[0]


def needs_bias_correction(layer: Node, format: WeightFormat | None, program: Program) -> bool:
    """Whether a dynamic layer has so few bits that its mean error matters, and no Gram matrix covers that."""
    is_searched = format is not None and format.searched
    is_compensated = layer.name in program.statistics.grams
    return is_searched and not is_compensated and "correct_bias" not in program.settings.skipped


def mean_error(layer: Node, weight_error: Tensor, program: Program) -> Tensor | None:
    """What an error in the weight adds to each output channel, on average over the synthetic rows."""
    rows = program.statistics.rows.get(layer.name)
    if rows is None or len(rows) < _MIN_ROWS:
        return None
    error = _grouped(layer, weight_error).float()
    return (error * rows.mean(0).view(error.shape[1:])).sum((2, 3)).t().flatten()


def _grouped(layer: Node, weight: Tensor) -> Tensor:
    groups = geometry.groups(layer)
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1).transpose(0, 1)


def _matmul(rows: Tensor, weight: Tensor) -> Tensor:
    return torch.einsum("rgk,ogk->rgo", rows.flatten(2), weight.flatten(2)).flatten(1)


def _mean_relative_noise(exact: Tensor, actual: Tensor) -> float:
    """The mean over rows of noise over power. A row's own mean is no signal: softmax and norms drop it."""
    signal = exact - exact.mean(1, keepdim=True) if exact.shape[1] > 1 else exact
    power = signal.square().sum(1)
    # A row whose few results happen to be near zero must not decide alone.
    return float(((actual - exact).square().sum(1) / power.clamp(min=power.median() / 8 + TINY)).mean())
