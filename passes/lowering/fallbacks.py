"""Gives a static layer a float path for the samples that its input's range does not hold.

    %y = dequantize(%qy)          %y = If(any(%outside)):
                                    then: where(not %outside, dequantize(%qy), conv2d(%x, dequantized W8))
                                    else: dequantize(%qy)

Each sample is judged alone, so its result does not depend on its batch.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..ir import Builder, Node, Role, Value
from ..ops import geometry
from ..quant.qparams import QParams
from ..quant.weights import Weight

# A sample that spans less than this share of the range has lost over two bits.
_MIN_SPAN_SHARE = 0.25


def with_fallback(build: Builder, y: Value, group: Sequence[Node], weight: Weight, qparams: QParams) -> Value:
    """The result ``y`` of a convolution and its activation, whose operand is quantized with ``qparams``."""
    layer, integers = group[0], weight.integer_view()
    assert integers is not None
    x = layer.inputs[0].node.inputs[0].node.inputs[0]
    low, high = qparams.limits
    limits = low, high, qparams.scale, _MIN_SPAN_SHARE * (high - low)
    outside = build.inline(_lie_outside, x, list(range(-1 - geometry.spatial_axes(layer), 0)), *limits)

    def in_float(build: Builder) -> Value:
        # A cast to the input's dtype is no constant, so freezing does not store the weight in float.
        qvalues = build.op("aten::type_as", integers.levels, x)
        copies = {
            layer.inputs[0]: build.op("aten::detach", x),
            layer.arg("weight"): build.op("aten::mul.Tensor", qvalues, integers.scale),
        }
        for node in group:
            inputs = [copies.get(value, value) for value in node.inputs]
            copies[node.output] = build.node(node.kind, inputs, [y.type], node.signature).output
        # With the kernel's result first, ``where`` keeps its layout, which suits the next kernels.
        inside = build.op("aten::logical_not", outside)
        return build.op("aten::where.self", inside, y, copies[group[-1].output])

    return build.choose(build.inline(_any, outside), in_float, lambda _: y)


def sink_conversions(qvalues: Value) -> None:
    """Where a result with a fallback is quantized again, convert it only on the float path."""
    for dequantize in qvalues.users:
        ends = [user for user in dequantize.output.users if user is user.block.end and user.block.owner]
        branch = ends[0].block.owner if len(ends) == 1 else None
        if branch is None or [user.role for user in branch.output.users] != [Role.QUANTIZE]:
            continue
        (quantize,), (then, otherwise) = branch.output.users, branch.blocks
        dequantize.move_before(then.start.next)
        quantize.output.replace_uses(branch.output)
        quantize.move_before(then.end)
        quantize.set_input(0, then.results[0])
        then.end.set_inputs([quantize.output])
        otherwise.end.set_inputs([qvalues])


def _lie_outside(
    x: Tensor, axes: list[int], least: float, most: float, step: float, least_span: float
) -> Tensor:
    low, high = x.amin(axes, keepdim=True).clamp_max(0.0), x.amax(axes, keepdim=True).clamp_min(0.0)
    is_clipped = torch.logical_or(low < least - step, high > most + step)
    if bool(is_clipped.any()):
        # Usual samples pass calibration's extremes too. That is harmless while it loses less than rounding.
        lost = (x - x.clamp(least, most)).square().mean(axes, keepdim=True)
        is_clipped = is_clipped.logical_and(lost > step * step / 12)
    return is_clipped.logical_or(high - low < least_span)


def _any(flags: Tensor) -> bool:
    return bool(flags.any())
