"""Chooses the factor s by which each channel of an activation is divided.

With ``a`` a channel's magnitude and ``w`` that of the weights that read it, s is ``a^alpha / w^beta``.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..ir import Node
from ..ops import channel_axes
from ..program import Program
from ..quant.evidence import operand_key
from ..quant.request import Scheme
from .trials import LayerTrial

# A channel that fires rarely may go well past what calibration saw of it. A static range must leave
# room for that, and only the loudest channels are known well enough to be scaled by their range.
HEADROOM = 2.0
_LOUD = 0.9

_EXPONENTS = [(alpha / 4, beta / 4) for alpha in range(1, 4) for beta in range(4 - alpha + 1)]
_STRENGTHS = (0.25, 0.5, 0.75)
_LARGEST_FACTOR = 64.0
_WORTHWHILE_NOISE = 0.9
_WORTHWHILE_SPREAD = 2.0
_SAMPLED_OUTPUTS = 256


def smoothing(layers: Sequence[Node], program: Program) -> Tensor | None:
    """For dynamic layers, which cannot clip: the strength with the least measured error, if any gains.

    With no rows to measure on, activations and weights share the difficulty equally.
    """
    if not (readers := _readers(layers, program)):
        return None
    activation, weight = _magnitudes(readers)
    ratio = _floored(activation) / _floored(weight)
    even = _centered(ratio.sqrt())
    if even.max() <= _WORTHWHILE_SPREAD * even.min():
        return None
    if not (trials := [trial for layer in layers if (trial := LayerTrial.of(layer, program))]):
        return even
    candidates = [_centered(ratio**strength) for strength in _STRENGTHS]
    errors = [sum(trial.error(factor) for trial in trials) for factor in candidates]
    unscaled = sum(trial.error() for trial in trials)
    return candidates[errors.index(min(errors))] if min(errors) < _WORTHWHILE_NOISE * unscaled else None


def equalizing(layers: Sequence[Node], program: Program) -> Tensor | None:
    """For static layers: the exponents that a model of the rounding noise likes best, if any gain."""
    readers = _readers(layers, program)
    per_sample = [
        layer for layer in layers if channel_axes.has_sample_ranges(layer, program.requests[layer.name])
    ]
    if not (any(reader.is_static for reader in readers) or (readers and per_sample)):
        return None
    activation, weight = _magnitudes(readers)
    activation, weight = activation.clamp(min=activation.quantile(_LOUD).clamp(min=1e-4)), _floored(weight)
    candidates = [_centered(activation**alpha / weight**beta) for alpha, beta in _EXPONENTS]
    noises = [sum(reader.noise(factor, HEADROOM) for reader in readers) for factor in candidates]
    unscaled = sum(reader.noise(torch.ones_like(weight), 1.0) for reader in readers)
    best = candidates[noises.index(min(noises))]
    return best if min(noises) < _WORTHWHILE_NOISE * unscaled and not _hurts(best, layers, program) else None


def _hurts(factor: Tensor, layers: Sequence[Node], program: Program) -> bool:
    """Whether the measured error of the quantized layers clearly rises. False if none can be measured.

    Synthetic rows tell it only roughly, so a close case is left to the noise model.
    """
    before = after = 0.0
    for layer in layers:
        is_rounded = program.requests[layer.name].scheme in (Scheme.STATIC, Scheme.DYNAMIC)
        if is_rounded and (trial := LayerTrial.of(layer, program)):
            low, high = program.evidence.profiles[operand_key(layer.name, 0)].scaled(1 / factor).limits
            before += trial.error()
            after += trial.error(factor, (HEADROOM * low, HEADROOM * high))
    return _WORTHWHILE_NOISE * after > before


@dataclass(frozen=True)
class _Reader:
    """What the noise of one quantized layer depends on. ``peaks`` is per output and input channel."""

    magnitude: Tensor
    power: Tensor
    peaks: Tensor
    energy: Tensor
    taps: int
    is_depthwise: bool
    is_static: bool

    def noise(self, factor: Tensor, headroom: float) -> float:
        """The rounding noise of activations and of weights, in proportion to the output's power."""
        step = (self.magnitude / factor).max() * (headroom if self.is_static else 1.0) / 255
        noise = step.square() * (self.energy * factor.square()).sum()
        # A depthwise weight has a scale for each input channel, which absorbs the factor.
        if not self.is_depthwise:
            weight_steps = (self.peaks * factor).amax(1) / 100
            noise += weight_steps.square().sum() * self.taps * (self.power / factor.square()).sum()
        return float(noise / (self.energy * self.power).sum().clamp(min=1e-30))


def _readers(layers: Sequence[Node], program: Program) -> list[_Reader]:
    readers = []
    for layer in layers:
        request, profile = program.requests[layer.name], program.evidence.profiles[operand_key(layer.name, 0)]
        weight = layer.const("weight").detach()
        groups = layer.const("groups") if layer.has_arg("groups") else 1
        taps = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
        # A sample of the output channels tells as much about the noise as all of them.
        sample = taps[:, :: max(1, taps.shape[1] // _SAMPLED_OUTPUTS)].float().transpose(0, 1).flatten(1, 2)
        if request.scheme in (Scheme.STATIC, Scheme.DYNAMIC) and profile.magnitude.any() and sample.any():
            readers.append(
                _Reader(
                    profile.magnitude,
                    profile.power,
                    sample.abs().amax(2),
                    sample.square().sum((0, 2)),
                    sample.shape[2],
                    is_depthwise=weight.shape[1] == 1,
                    is_static=request.scheme is Scheme.STATIC,
                )
            )
    return readers


def _magnitudes(readers: Sequence[_Reader]) -> tuple[Tensor, Tensor]:
    """Per input channel, of the activations and of the weights, each relative to its greatest."""
    activations = [reader.magnitude / reader.magnitude.max() for reader in readers]
    weights = [reader.peaks.amax(0) / reader.peaks.max() for reader in readers]
    return torch.stack(activations).amax(0), torch.stack(weights).amax(0)


def _floored(magnitudes: Tensor) -> Tensor:
    return magnitudes.clamp(min=magnitudes.median().clamp(min=1e-4) / 4)


def _centered(factor: Tensor) -> Tensor:
    return (factor / factor.median()).clamp(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)
