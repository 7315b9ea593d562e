"""Convolutions with a range for each sample, with their activation and residual."""

import torch
from torch import Tensor

from ...backend import per_sample
from ...backend.match import Match
from ...backend.target import Kernel
from ...ir import Builder, Node, Value
from ...ops import geometry
from ...quant.precision import Scheme
from . import layers, schemas

_OP = schemas.op("per_sample_convolution")


def kernels() -> dict[tuple[str, Scheme], Kernel]:
    kernel = Kernel(
        _OP,
        _convolution,
        [schemas.ASYMMETRIC, schemas.SCALED_ELU, schemas.CAST_BEFORE_SUM, layers.OVERFLOWS],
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
        return build.op(_OP, *layer, *schemas.epilogue(match, tail), residual, residual_last)

    return schemas.with_residual(match, call, lambda residual: match.build.inline(_fits, residual, x))


def _fits(residual: Tensor, x: Tensor) -> bool:
    """Whether the kernel can add this operand, sample by sample."""
    return residual.dtype == torch.float32 and residual.dim() == x.dim() and residual.size(0) == x.size(0)
