"""Convolutions with a range for each sample.

One call convolves the whole quantized batch q. With w the dequantized weight, each sample's result is then

    y = scale * conv(q, w) + bias - scale * zero_point * sum(w)

The kernel takes one gain and one bias for a call. So a quantized result takes a call for each sample.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...backend import input_checks, per_sample
from ...backend.match import Match
from ...backend.target import Kernel, Trap
from ...ir import Builder, Value
from ...ops import geometry
from ...quant.precision import Scheme
from ..engines import degenerate_shapes
from .convolution import as_sequence, check_sizes, padded_with
from .onednn import ACTIVATION_TAILS, ASYMMETRIC, POST_OP_NEEDS_2D, Filter, OneDNN, packed, parts_of

_TRAPS = (
    ASYMMETRIC,
    POST_OP_NEEDS_2D,
    degenerate_shapes.SKIPS_ROWS,
    Trap("a volume has no range for each sample", lambda op: geometry.spatial_axes(op.node) == 3),
    Trap(
        "oneDNN gets a depthwise convolution with a channel multiplier wrong",
        lambda op: geometry.has_channel_multiplier(op.node),
    ),
)


def kernels(onednn: OneDNN) -> dict[tuple[str, Scheme], Kernel]:
    emit = partial(_convolution, onednn)
    kernel = Kernel(onednn.op, emit, _TRAPS, ACTIVATION_TAILS, float_output=True, gives_levels=True)
    return {("conv", Scheme.DYNAMIC): kernel}


def _convolution(onednn: OneDNN, match: Match) -> Value:
    build, node, axes = match.build, match.node, geometry.spatial_axes(match.node)
    qweight, weight_scale, bias = parts_of(match)
    stride, margins, dilation = (geometry.per_axis(node, name) for name in ("stride", "padding", "dilation"))
    filter_ = Filter(qweight, weight_scale, bias, stride, [0] * axes, dilation, geometry.groups(node))
    usual_shape = match.usual_shape(margins)

    def convolved(build: Builder, x: Value, convolve: Callable[[Value], Value]) -> Value:
        y = degenerate_shapes.convolve_safely(build, node, x, filter_.padding, padded_with, convolve)
        return build.inline(as_sequence, y) if axes == 1 else y

    def all_at_once(x: Value, scale: Value, zero_point: Value) -> Value:
        unbiased, by_channel = replace(filter_, bias=torch.zeros_like(bias)), (-1, *[1] * axes)
        y = convolved(
            build, x, lambda x: onednn.convolve(match, x, unbiased, packed(match, x, filter_, usual_shape))
        )
        sums = (qweight.flatten(1).sum(1) * weight_scale).float().view(by_channel)
        lowest = build.op("aten::mul.Tensor", scale, zero_point)
        offset = build.op("aten::addcmul", bias.float().view(by_channel), lowest, sums, value=-1)
        return build.op("aten::addcmul.out", offset, y, scale, out=y)

    def one_sample(build: Builder, x: Value, scale: Value, zero_point: Value) -> Value:
        inner, activation = replace(match, build=build), next(iter(match.tail), None)
        # The sum of an empty batch's scales is a number too.
        qparams = build.op("aten::sum", scale), build.op("aten::sum", zero_point)

        def convolve(x: Value) -> Value:
            weight = packed(inner, x, filter_, usual_shape and [1, *usual_shape[1:]])
            return onednn.convolve(
                inner, x, filter_, weight, activation, match.output, dynamic_qparams=qparams
            )

        return convolved(build, x, convolve)

    def kernel(x: Value) -> Value:
        check_sizes(match, x)
        scale, zero_point = per_sample.choose_qparams(build, x, axes)
        operands = build.inline(_padded_levels, x, scale, zero_point, margins), scale, zero_point
        if match.output is None and not match.tail:
            return all_at_once(*operands)
        if match.output is None:
            # A fused activation may make 0 of NaN. For a quantized result, ``guard_inputs`` checks.
            build.inline(input_checks.check_finite, scale)
        return per_sample.one_by_one(build, operands, one_sample)

    # Dividing by the scales would make floats of integers.
    input_checks.require_float32(build, node.inputs[0])
    return match.batched(axes + 2, kernel, build.op("aten::detach", node.inputs[0]))


def _padded_levels(x: Tensor, step: Tensor, zero_point: Tensor, margins: list[int]) -> Tensor:
    """The levels with their channels innermost, and with each sample's own zero point around them."""
    sizes = [x.size(0)] + [x.size(2 + axis) + 2 * margins[axis] for axis in range(len(margins))] + [x.size(1)]
    padded = torch.empty(sizes, dtype=torch.uint8).movedim(-1, 1)
    inside = padded
    if max(margins) > 0:
        padded.copy_(zero_point.to(torch.uint8))
        for axis in range(len(margins)):
            inside = inside.narrow(2 + axis, margins[axis], x.size(2 + axis))
    # The cast truncates, so adding a half makes it round. Torch vectorizes it only by way of int16.
    inside.copy_((x * step.reciprocal()).add_(zero_point + 0.5).to(torch.int16))
    return padded
