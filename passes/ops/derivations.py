"""How a result's qparams follow from its operand's, and whether they can then hold it."""

import math

from ..ir import Node, constant
from ..quant.qparams import QMAX, QParams
from . import geometry
from .definition import Derivation

# A result must span this many quantization steps. A range of 4 bits has 15.
_MIN_STEPS = 14
TANH_SCALE = 2 / 256
# Adding a number may make the scale this many times larger.
_MAX_SCALE_GROWTH = 8


def clamp_fits(node: Node, operand: QParams) -> bool:
    low, high = map(constant, node.inputs[1:])
    lowest, highest = operand.limits
    lowest = lowest if low is None else max(low, lowest)
    highest = highest if high is None else min(high, highest)
    return highest - lowest >= _MIN_STEPS * operand.scale


def leaky_relu_fits(node: Node, operand: QParams) -> bool:
    lowest, highest = operand.limits
    return bool(lowest <= lowest * node.const("negative_slope") <= highest)


def average_fits(node: Node, operand: QParams) -> bool:
    """Whether the divisor is near the window's size. Any other scales the result."""
    divisor = node.const("divisor_override") if node.has_arg("divisor_override") else None
    if divisor is None:
        return True
    if divisor is ... or node.const("kernel_size") is ...:
        return False
    size = math.prod(geometry.per_axis(node, "kernel_size"))
    return bool(size <= divisor <= 2 * size)


def offset_fits(node: Node, operand: QParams) -> bool:
    """Whether the scale stays small. A range includes zero, so a large offset stretches it."""
    return chosen_by_kernel(node, operand).scale <= _MAX_SCALE_GROWTH * operand.scale


def tanh_fits(node: Node, operand: QParams) -> bool:
    lowest, highest = map(math.tanh, operand.limits)
    return highest - lowest >= 2 * _MIN_STEPS * TANH_SCALE


def fixed(scale: float, zero_point: int) -> Derivation:
    return lambda node, operand: QParams(scale, zero_point)


def chosen_by_kernel(node: Node, operand: QParams) -> QParams:
    """The qparams that torch's kernel picks for adding or multiplying by a number."""
    number, (scale, zero_point) = node.const("other"), (operand.scale, operand.zero_point)
    if node.kind == "aten::add":
        # The integers stay as they are, unless zero would leave the range, which is then stretched to it.
        moved = zero_point - round(number / scale)
        span = max(moved, QMAX) - min(moved, 0)
        return QParams(span / QMAX * scale, min(max(moved, 0), QMAX))
    if number > 0:
        return QParams(number * scale, zero_point, operand.top)
    return QParams(-number * scale, QMAX - zero_point) if number else QParams(1.0, 0)
