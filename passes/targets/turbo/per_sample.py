"""Convolutions with a range for each sample.

The static kernel takes its input's grid as arguments, and can finish in floats or in levels. So each sample
is one call of it, with the activation and the residual sum.
"""

import math

import torch
from torch import Tensor

from ...backend import per_sample
from ...backend.match import Match
from ...backend.target import Kernel
from ...ir import Builder, Node, Value
from ...ops import geometry
from ...quant.precision import Scheme
from . import layers, schemas


def kernels() -> dict[tuple[str, Scheme], Kernel]:
    traps = [
        schemas.VOLUMES,
        schemas.ASYMMETRIC,
        schemas.SCALED_ELU,
        schemas.CAST_BEFORE_SUM,
        layers.OVERFLOWS,
    ]
    kernel = Kernel(
        schemas.op("convolution"),
        _convolution,
        traps,
        schemas.ACTIVATION_TAILS,
        float_output=True,
        pairing=layers.pairing,
        float_tails=schemas.LAYER_TAILS,
        gives_levels=True,
    )
    return {("conv", Scheme.DYNAMIC): kernel}


def _convolution(match: Match) -> Value:
    node, axes = match.node, geometry.spatial_axes(match.node)
    settings = [match.per_axis(name, axes) for name in ("stride", "padding", "dilation")]
    layer = node.inputs[0], layers.packed(match), *settings, per_sample.STEPS, per_sample.LEAST_STEP

    def call(build: Builder, tail: list[Node], residual: Value | None = None) -> Value:
        residual_last = bool(tail) and tail[0].kind != "aten::add"
        ending = *schemas.activation(*tail), *schemas.output(match.output), residual, residual_last
        return build.inline(_by_sample, *layer, *ending)

    if (found := schemas.residual_of(match)) is None:
        return call(match.build, match.tail)
    total, residual = found
    at = match.tail.index(total)
    before = [node, *match.tail][at].output

    def apart(build: Builder) -> Value:
        y = call(build, match.tail[:at])
        y = build.op("aten::add.Tensor", *(y if x is before else x for x in total.inputs[:2]))
        for activation in match.tail[at + 1 :]:
            y = build.node(
                activation.kind, [y, *activation.inputs[1:]], [y.type], activation.signature
            ).output
        return y

    fits = match.build.inline(_fits, residual, node.inputs[0])
    return match.build.choose(fits, lambda build: call(build, match.tail, residual), apart)


def _fits(residual: Tensor, x: Tensor) -> bool:
    """Whether the kernel can add this operand, sample by sample."""
    return residual.dtype == torch.float32 and residual.dim() == x.dim() and residual.size(0) == x.size(0)


def _by_sample(
    x: Tensor,
    packed: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    steps: float,
    least_step: float,
    activation: str,
    alpha: float,
    beta: float,
    y_scale: float | None,
    y_zero_point: int,
    residual: Tensor | None,
    residual_last: bool,
) -> Tensor:
    count = max(x.size(0), 1) if x.dim() == len(stride) + 2 else 1
    results: list[Tensor] = []
    for index in range(count):
        sample, addend = x.detach(), residual
        if count > 1:
            sample = sample.narrow(0, index, 1)
            addend = None if residual is None else residual.narrow(0, index, 1)
        low, high = _extremes(sample)
        is_finite = math.isfinite(high - low)
        step = max((high - low) / steps, least_step) if is_finite else 1.0
        zero_point = math.ceil(-low / step) if is_finite else 0
        levels = torch.ops.jitquant_turbo.quantize(sample, step, zero_point)
        y = torch.ops.jitquant_turbo.convolution(
            levels, step, zero_point, packed, stride, padding, dilation, None,
            activation, alpha, beta, y_scale, y_zero_point, addend, 0.0, 0, residual_last,
        )  # fmt: skip
        results.append(y if is_finite else y.fill_(math.nan))
    return results[0] if count == 1 else torch.cat(results)


def _extremes(x: Tensor) -> tuple[float, float]:
    """The least and the greatest of the values and zero. Both are NaN if a value is."""
    if x.numel() == 0:
        return 0.0, 0.0
    # Torch would first copy a tensor that is not contiguous.
    low, high = torch.aminmax(x if x.is_contiguous() else x.movedim(1, -1))
    return float(low.clamp_max(0.0)), float(high.clamp_min(0.0))
