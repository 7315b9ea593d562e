"""Convolutions with a range for each sample.

One call convolves the levels of the whole batch. With w the rounded weight, each sample's result is then

    y = step * conv(levels, w) + bias - step * zero_point * sum(w)
"""

from functools import partial

import torch
from torch import Tensor

from ...backend import refusals, samples
from ...backend.match import Match
from ...backend.target import Kernel, Trap
from ...ir import Value
from ...ops import geometry
from ...quant.request import Scheme
from ..engines import thin_inputs
from .convolution import as_sequence, check_sizes, padded_with_level
from .onednn import ASYMMETRIC, Filter, OneDNN, packed, parts_of

_TRAPS = (
    ASYMMETRIC,
    thin_inputs.SKIPS_ROWS,
    Trap("a volume has no range for each sample", lambda op: geometry.spatial_axes(op.node) == 3),
    Trap(
        "oneDNN gets a depthwise convolution with a channel multiplier wrong",
        lambda op: geometry.has_channel_multiplier(op.node),
    ),
)


def kernels(onednn: OneDNN) -> dict[tuple[str, Scheme], Kernel]:
    return {("conv", Scheme.DYNAMIC): Kernel(onednn.op, partial(_convolution, onednn), _TRAPS)}


def _convolution(onednn: OneDNN, match: Match) -> Value:
    build, node, axes = match.build, match.node, geometry.spatial_axes(match.node)
    levels, scale, bias = parts_of(match)
    stride, margins, dilation = (match.per_axis(name, axes) for name in ("stride", "padding", "dilation"))
    filter_ = Filter(
        levels, scale, torch.zeros_like(bias), stride, [0] * axes, dilation, node.const("groups")
    )
    by_channel = (-1, *[1] * axes)
    sums = (levels.flatten(1).sum(1) * scale).float().view(by_channel)

    def convolve(x: Value) -> Value:
        return onednn.convolve(match, x, filter_, packed(match, x, filter_, match.usual_shape(margins)))

    def kernel(x: Value) -> Value:
        check_sizes(match, x)
        step, zero_point = samples.grids(build, x, axes)
        padded = build.inline(_padded_levels, x, step, zero_point, margins)
        y = thin_inputs.convolve_thickened(build, node, padded, filter_.padding, padded_with_level, convolve)
        y = build.inline(as_sequence, y) if axes == 1 else y
        lowest = build.op("aten::mul.Tensor", step, zero_point)
        offset = build.op("aten::addcmul", bias.float().view(by_channel), lowest, sums, value=-1)
        return build.op("aten::addcmul.out", offset, y, step, out=y)

    # Dividing by the steps would make floats of integers.
    refusals.require_float32(build, node.inputs[0])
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
