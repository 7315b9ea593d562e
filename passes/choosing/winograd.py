"""Chooses the static convolutions that run by the 8-bit form of Winograd's algorithm.

That form takes 17 multiplies in place of 36, but rounds both operands again. So a layer gets it only if it is
much faster at the layer's shape, and if the error that it adds on a synthetic image is small.
"""

import math

import torch
import torch.nn.functional as F

from ..calibration.synthetic_rows import image_like
from ..ir import Node
from ..layer_error import decibels
from ..ops import table, winograd
from ..program import Program
from ..quant.precision import Precision, Scheme
from ..quant.statistics import operand_key
from ..reasons import Reason

# With fewer inputs, the transforms outweigh the saving.
_MIN_INPUTS = 192
# On a smaller map, reading twice the weights does. On a larger one, the library's exact form is as fast.
_PIXELS = range(6 * 6, 20 * 20 + 1)
# The most that a layer's SQNR may fall, in decibels.
_MAX_LOSS = 6.0
_IMAGE_SIZE = 8


def choose_winograd(program: Program) -> bool:
    """Give Winograd's algorithm to the automatic layers that gain by it, and take it from any that cannot."""
    before, target = dict(program.requests), program.target
    kernel = target.kernels.get(("conv", Scheme.STATIC)) if target else None
    may_choose = "choose_winograd" not in program.settings.skipped
    for node in program.walk():
        request = program.requests.get(node.name)
        if request is None or request.precision not in (Precision.STATIC, Precision.WINOGRAD):
            continue
        if not (kernel and kernel.has_winograd and _suits(node)):
            program.requests[node.name] = request.at(Precision.STATIC)
        elif may_choose and request.is_automatic and _is_faster(node, program):
            if (loss := measured_loss(node, program)) <= _MAX_LOSS:
                reason = Reason("Winograd's algorithm costs it {:.0f} dB of its own SQNR", (loss,))
                program.requests[node.name] = request.at(Precision.WINOGRAD, reason)
    return program.requests != before


def _suits(node: Node) -> bool:
    return node.kind == "aten::conv2d" and not table.describe(node).refusal(node) and winograd.suits(node)


def _is_faster(conv: Node, program: Program) -> bool:
    shapes, inputs = program.statistics.shapes.get(conv.name), conv.const("weight").shape[1]
    return shapes is not None and inputs >= _MIN_INPUTS and math.prod(shapes.shape[-2:]) in _PIXELS


def measured_loss(conv: Node, program: Program) -> float:
    """By how many decibels the algorithm lowers the SQNR of a static layer, for some of its outputs."""
    key = operand_key(conv.name, 0)
    stats, seen = program.statistics.channel_stats.get(key), program.ranges.usable(key)
    if stats is None or seen is None or program.target is None:
        return math.inf
    weight = conv.const("weight").detach().float()
    weight = weight[:: len(weight) // winograd.OUTPUT_STEP]
    scale = program.target.weight_limits("conv", Scheme.STATIC, conv).finest_scale(weight)
    levels, step = (weight / scale.view(-1, 1, 1, 1)).round(), seen.qparams.scale
    x = image_like(stats, _IMAGE_SIZE).clamp(*seen.qparams.limits)
    exact, rounded = F.conv2d(x, weight), (x / step).round() * step
    direct = F.conv2d(rounded, levels * scale.view(-1, 1, 1, 1))
    fast = winograd.convolve(rounded, step, winograd.dequantized(levels, scale), None, [0, 0])
    # The mean error is for the bias to cancel.
    return decibels(*(torch.var(y - exact, (-2, -1)).sum() for y in (fast, direct)))
