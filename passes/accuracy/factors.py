"""Chooses the factor by which each channel of an activation is divided, and the weights multiplied.

With ``a`` a channel's magnitude and ``w`` that of the weights that read it, a factor is ``a^alpha / w^beta``.
A few exponents are tried, and the best is kept if it clearly lowers the layers' error.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from ..ir import Node
from ..layer_error import TINY, ExpectedError, SimulatedError, stacked_weight
from ..program import Program
from ..quant.precision import Precision, Scheme
from ..quant.rotation import Rotation
from ..quant.statistics import operand_key

_Choice = TypeVar("_Choice")

# A channel that fires rarely may go well past what calibration saw of it. A static range must leave
# room for that, and only the largest channels are known well enough to be scaled by their range.
HEADROOM = 2.0
_WELL_KNOWN = 0.9

_EXPONENTS = [(alpha / 4, beta / 4) for alpha in range(1, 4) for beta in range(4 - alpha + 1)]
_STRENGTHS = (0.25, 0.5, 0.75)
# Before a rotation, one half evens out input and weight, and less than that is safer.
_ROTATED_STRENGTHS = (0.25, 0.5)
_LARGEST_FACTOR = 64.0
_WORTHWHILE_ERROR = 0.9
_WORTHWHILE_SPREAD = 2.0


def _best(choices: Sequence[_Choice], error: Callable[[_Choice], float], current: float) -> _Choice | None:
    errors = list(map(error, choices))
    return choices[errors.index(min(errors))] if min(errors) < _WORTHWHILE_ERROR * current else None


def smoothing(layers: Sequence[Node], program: Program) -> Tensor | None:
    """For dynamic layers, which cannot clip. Without rows to simulate, both exponents are one half."""
    if not (expected := _expected(layers, program)):
        return None
    activation, weight = _magnitudes(list(expected.values()))
    ratio = _floored(activation) / _floored(weight)
    even = _centered(ratio.sqrt())
    if even.max() <= _WORTHWHILE_SPREAD * even.min():
        return None
    if not (simulated := [each for layer in layers if (each := SimulatedError.of([layer], program))]):
        return even

    def error(factor: Tensor | None) -> float:
        return sum(each.relative_noise(factor) for each in simulated)

    return _best([_centered(ratio**strength) for strength in _STRENGTHS], error, error(None))


def equalizing(layers: Sequence[Node], program: Program) -> Tensor | None:
    """For layers whose channels all share one range: static ones, and convolutions that are per sample."""
    expected, requests = _expected(layers, program), program.requests
    static = [layer for layer in expected if requests[layer.name].scheme is Scheme.STATIC]
    if not (static or (expected and any(requests[x.name].precision is Precision.PER_SAMPLE for x in layers))):
        return None
    activation, weight = _magnitudes(list(expected.values()))
    activation = activation.clamp(min=activation.quantile(_WELL_KNOWN).clamp(min=1e-4))
    weight = _floored(weight)

    def error(factor: Tensor, headroom: float = HEADROOM) -> float:
        return sum(
            each.relative_noise(factor, headroom if x in static else 1.0) for x, each in expected.items()
        )

    factors = [_centered(activation**alpha / weight**beta) for alpha, beta in _EXPONENTS]
    best = _best(factors, error, error(torch.ones_like(weight), 1.0))
    return None if best is None or _raises_error(best, list(expected), program) else best


def _raises_error(factor: Tensor, layers: Sequence[Node], program: Program) -> bool:
    """Whether the simulated error clearly rises. It is only rough, so a close case is left to the formula."""
    before = after = 0.0
    for layer in layers:
        if simulated := SimulatedError.of([layer], program):
            low, high = program.statistics.channel_stats[operand_key(layer.name, 0)].scaled(1 / factor).limits
            before += simulated.relative_noise()
            after += simulated.relative_noise(factor, (HEADROOM * low, HEADROOM * high))
    return _WORTHWHILE_ERROR * after > before


def best_rotation(ops: Sequence[Node], program: Program) -> tuple[Rotation, float] | None:
    """The better of the plain rotation and a smoothed one for ops that share a rotation, and its error.

    Rotation evens out the features within a block, but the noise still grows with the norms of input and
    weight. Their product is least if each feature is as large in one as in the other. That suits the largest
    rows and may ruin the rest, so the simulation measures each row's error relative to that row.
    """
    if (simulated := SimulatedError.of(ops, program)) is None:
        return None
    stats, rows = program.statistics.channel_stats, program.statistics.rows
    measured = [op for op in dict.fromkeys(ops) if op.name in rows and operand_key(op.name, 0) in stats]
    power = torch.stack([stats[operand_key(op.name, 0)].power for op in measured]).mean(0)
    spread = (power - simulated.corrected_mean.square()).clamp(min=0).sqrt()
    norms = torch.linalg.vector_norm(stacked_weight(measured).float(), dim=0)
    ratio = _relative(norms) / _relative(spread)
    plain, error = Rotation.plain(len(ratio)), functools.cache(simulated.rotated_relative_noise)
    smoothed = [Rotation.smoothed(ratio**strength) for strength in _ROTATED_STRENGTHS]
    rotation = _best(smoothed, error, error(plain)) or plain
    # The MSE search weighs each rotated feature by its power. A few rows give only a rough estimate of that.
    power = rotation.of_rows(simulated.rows.flatten(1) - simulated.corrected_mean).square()
    relative_power = (power / power.mean(1, keepdim=True).clamp(min=TINY)).mean(0)
    importance = relative_power + 0.25 if relative_power.isfinite().all() else None
    return replace(rotation, importance=importance), error(rotation)


def _expected(layers: Sequence[Node], program: Program) -> dict[Node, ExpectedError]:
    """For those of the layers that are quantized, and whose input and weight are not all zeros."""
    quantized = [x for x in layers if program.requests[x.name].scheme in (Scheme.STATIC, Scheme.DYNAMIC)]
    errors = {layer: error.sampled() for layer in quantized if (error := ExpectedError.of(layer, program))}
    return {layer: e for layer, e in errors.items() if e.stats.magnitude.any() and e.weight.any()}


def _magnitudes(layers: Sequence[ExpectedError]) -> tuple[Tensor, Tensor]:
    """Per input channel, of the activations and of the weights, each relative to its greatest."""
    activations = [each.stats.magnitude / each.stats.magnitude.max() for each in layers]
    weights = [each.peaks.amax(0) / each.peaks.max() for each in layers]
    return torch.stack(activations).amax(0), torch.stack(weights).amax(0)


def _floored(magnitudes: Tensor) -> Tensor:
    """A small channel may not stay so in use. None counts as less than a quarter of the median."""
    return magnitudes.clamp(min=magnitudes.median().clamp(min=1e-4) / 4)


def _relative(magnitudes: Tensor) -> Tensor:
    typical = magnitudes.median().clamp(min=1e-3 * float(magnitudes.max()) + TINY)
    return (magnitudes / typical).clamp(min=0.25)


def _centered(factor: Tensor) -> Tensor:
    return (factor / factor.median()).clamp(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)
