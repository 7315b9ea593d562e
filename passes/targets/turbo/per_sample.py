"""Convolutions with a range for each sample.

The static kernel takes its input's qparams as arguments, and can give floats or quantized values. So each
sample is one call of it, with the activation and the residual sum.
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
    kernel = Kernel(
        schemas.op("convolution"),
        _convolution,
        [schemas.VOLUMES, schemas.ASYMMETRIC, schemas.SCALED_ELU, schemas.CAST_BEFORE_SUM, layers.OVERFLOWS],
        schemas.ACTIVATION_TAILS,
        float_output=True,
        pairing=layers.pairing,
        float_tails=schemas.LAYER_TAILS,
        gives_levels=True,
    )
    return {("conv", Scheme.DYNAMIC): kernel}


def _convolution(match: Match) -> Value:
    x = match.node.inputs[0]
    settings = [geometry.per_axis(match.node, name) for name in ("stride", "padding", "dilation")]
    layer = x, layers.packed(match), *settings, per_sample.INTERVALS, per_sample.LEAST_SCALE

    def call(build: Builder, tail: list[Node], residual: Value | None) -> Value:
        residual_last = bool(tail) and tail[0].kind != "aten::add"
        return build.inline(_by_sample, *layer, *schemas.epilogue(match, tail), residual, residual_last)

    return schemas.with_residual(match, call, lambda residual: match.build.inline(_fits, residual, x))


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
    return results[0] if count == 1 else _joined(results, len(stride))


def _joined(samples: list[Tensor], axes: int) -> Tensor:
    """The batch, with channels innermost as in each sample. Torch keeps that layout only for images."""
    batch = torch.cat(samples)
    return batch.transpose(1, 2).contiguous().transpose(1, 2) if axes == 1 else batch


def _extremes(x: Tensor) -> tuple[float, float]:
    """The least and the greatest of the values and zero. Both are NaN if a value is."""
    if x.numel() == 0:
        return 0.0, 0.0
    # Torch would first copy a tensor that is not contiguous.
    low, high = torch.aminmax(x if x.is_contiguous() else x.movedim(1, -1))
    return float(low.clamp_max(0.0)), float(high.clamp_min(0.0))
