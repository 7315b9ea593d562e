"""Convolutions with a range for each sample.

One call convolves the levels of the whole batch. With w the rounded weight, each sample's result is then

    y = step * conv(levels, w) + bias - step * zero_point * sum(w)

The kernel takes one gain and one bias for a call. So to give levels, each sample is a call of its own.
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
from .convolution import as_sequence, check_sizes, padded_with_level
from .onednn import ACTIVATION_TAILS, ASYMMETRIC, CURVES_NEED_IMAGES, Filter, OneDNN, packed, parts_of

_TRAPS = (
    ASYMMETRIC,
    CURVES_NEED_IMAGES,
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
    levels, scale, bias = parts_of(match)
    stride, margins, dilation = (match.per_axis(name, axes) for name in ("stride", "padding", "dilation"))
    filter_ = Filter(levels, scale, bias, stride, [0] * axes, dilation, geometry.groups(node))
    usual_shape = match.usual_shape(margins)

    def thickened(build: Builder, x: Value, convolve: Callable[[Value], Value]) -> Value:
        y = degenerate_shapes.convolve_thickened(build, node, x, filter_.padding, padded_with_level, convolve)
        return build.inline(as_sequence, y) if axes == 1 else y

    def all_at_once(x: Value, step: Value, zero_point: Value) -> Value:
        unbiased, by_channel = replace(filter_, bias=torch.zeros_like(bias)), (-1, *[1] * axes)
        y = thickened(
            build, x, lambda x: onednn.convolve(match, x, unbiased, packed(match, x, filter_, usual_shape))
        )
        sums = (levels.flatten(1).sum(1) * scale).float().view(by_channel)
        lowest = build.op("aten::mul.Tensor", step, zero_point)
        offset = build.op("aten::addcmul", bias.float().view(by_channel), lowest, sums, value=-1)
        return build.op("aten::addcmul.out", offset, y, step, out=y)

    def one_sample(build: Builder, x: Value, step: Value, zero_point: Value) -> Value:
        inner, activation = replace(match, build=build), next(iter(match.tail), None)
        # The sum of an empty batch's steps is a number too.
        grid = build.op("aten::sum", step), build.op("aten::sum", zero_point)

        def convolve(x: Value) -> Value:
            weight = packed(inner, x, filter_, usual_shape and [1, *usual_shape[1:]])
            return onednn.convolve(inner, x, filter_, weight, activation, match.output, grid=grid)

        return thickened(build, x, convolve)

    def kernel(x: Value) -> Value:
        check_sizes(match, x)
        step, zero_point = per_sample.grids(build, x, axes)
        operands = build.inline(_padded_levels, x, step, zero_point, margins), step, zero_point
        if match.output is None and not match.tail:
            return all_at_once(*operands)
        if match.output is None:
            # A fused activation may make 0 of NaN. Levels are guarded on every target.
            build.inline(input_checks.check_finite, step)
        return per_sample.one_by_one(build, operands, one_sample)

    # Dividing by the steps would make floats of integers.
    input_checks.require_float32(build, node.inputs[0])
    x = build.op("aten::detach", node.inputs[0])
    return kernel(x) if match.least_rank >= axes + 2 else match.batches.apply(build, x, axes + 2, kernel)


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
