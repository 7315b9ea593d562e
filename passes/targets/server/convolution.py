"""Convolutions, and batch norm as a depthwise one."""

from functools import partial

import torch

from ...analysis import shapes
from ...backend import input_checks
from ...backend.match import Match
from ...backend.target import Candidate, Kernel, Trap
from ...ir import Builder, Value
from ...ir.types import CHANNELS_LAST
from ...ops import geometry
from ...ops.batch_norm import gain_and_bias
from ...quant.precision import Scheme
from ..engines import degenerate_shapes
from ..engines.convolutions import with_channels_repeated
from .conversions import check_source
from .onednn import ACTIVATION_TAILS, ASYMMETRIC, POST_OP_NEEDS_2D, Filter, OneDNN, packed, parts_of

_FEW_CHANNELS = 4


def kernels(onednn: OneDNN) -> dict[tuple[str, Scheme], Kernel]:
    conv_traps = [
        ASYMMETRIC,
        POST_OP_NEEDS_2D,
        degenerate_shapes.SKIPS_ROWS,
        Trap(
            "the sum's result may be one column",
            lambda op: len(op.inputs) > 1 and degenerate_shapes.misreads_columns(op.node),
        ),
        Trap("the sum needs a 2-d residual of the same shape", _cannot_sum),
    ]
    images_only = Trap("only a batch of images is normalized in 8 bits", lambda op: op.rank != 4)
    tails = (("add", "relu"), ("add",), *ACTIVATION_TAILS)
    convolution, batch_norm = partial(_convolution, onednn), partial(_batch_norm, onednn)
    return {
        ("conv", Scheme.STATIC): Kernel(onednn.op, convolution, conv_traps, tails, float_output=True),
        ("batch_norm", Scheme.STATIC): Kernel(
            onednn.op, batch_norm, [images_only], ACTIVATION_TAILS, float_output=True
        ),
    }


def _cannot_sum(op: Candidate) -> bool:
    if len(op.inputs) == 1:
        return False
    needs_clamp = len(op.tail) > 1 and op.output is not None and op.output.zero_point != 0
    is_image = op.node.kind == "aten::conv2d" and op.rank == 4
    return needs_clamp or not is_image or not shapes.same_shape(*op.tail[0].inputs[:2])


def _convolution(onednn: OneDNN, match: Match) -> Value:
    node, operand = match.node, match.inputs[0].qparams
    axes, (qweight, scale, bias) = geometry.spatial_axes(node), parts_of(match)
    stride, padding, dilation = (geometry.per_axis(node, name) for name in ("stride", "padding", "dilation"))
    margins, groups = [0] * axes, geometry.groups(node)
    if operand.zero_point or geometry.can_miss_input(node):
        margins, padding = padding, margins
    multiplier = len(qweight) // groups if geometry.has_channel_multiplier(node) else 1
    filter_ = Filter(qweight, scale, bias, stride, padding, dilation, groups * multiplier).on(operand)
    shape = match.usual_shape(margins) if multiplier == 1 else None
    residual = match.inputs[1] if len(match.inputs) > 1 else None
    activation = next((node for node in match.tail if node.kind != "aten::add"), None)

    check_source(match.x)
    quantize = match.x.made_by("aten::quantize_per_tensor")
    # The rank is proved only for the convolution's own block.
    is_image = quantize is not None and quantize.block is match.node.block and match.rank == 4
    if quantize and is_image and filter_.qweight.shape[1] * filter_.groups <= _FEW_CHANNELS:
        # Torch interleaves an image's planes twice as fast in float as in uint8.
        image = Builder(quantize).op("aten::contiguous", quantize.inputs[0], memory_format=CHANNELS_LAST[4])
        quantize.set_input(0, image)

    pad = partial(padded_with, value=operand.zero_point)

    def convolve(x: Value) -> Value:
        weight = packed(match, x, filter_, shape)
        return onednn.convolve(match, x, filter_, weight, activation, match.output, residual)

    def kernel(x: Value) -> Value:
        check_sizes(match, x)
        if multiplier > 1:
            x = match.build.inline(with_channels_repeated, x, multiplier)
        if any(margins):
            x = pad(match.build, x, [margin for margin in reversed(margins) for _ in range(2)])
        y = degenerate_shapes.convolve_safely(match.build, node, x, padding, pad, convolve)
        return match.build.inline(as_sequence, y) if axes == 1 else y

    return match.batched(axes + 2, kernel)


def padded_with(build: Builder, x: Value, sides: list[int], value: int = 0) -> Value:
    return build.op("aten::constant_pad_nd", x, sides, value)


def check_sizes(match: Match, x: Value) -> None:
    # oneDNN gives an empty result for an input that is too small.
    least = [window.least_input for window in geometry.windows(match.node)]
    input_checks.require_sizes(match.build, x, [size if size > 1 else 0 for size in least])


def as_sequence(y: torch.Tensor) -> torch.Tensor:
    # The kernel runs a sequence as an image of one row, and leaves an empty batch that way.
    return y.flatten(2)


def _batch_norm(onednn: OneDNN, match: Match) -> Value:
    gain, bias = gain_and_bias(match.node, torch.float64)
    ones = match.packer.once(("identity", len(gain)), lambda: torch.ones(len(gain), 1, dtype=torch.int8))
    filter_ = Filter.pointwise(ones, gain, bias, len(gain)).on(match.inputs[0].qparams)
    weight, activation = packed(match, match.x, filter_), next(iter(match.tail), None)
    return onednn.convolve(match, match.x, filter_, weight, activation, match.output)
