"""Dynamic quantization with a range for each row, so that one token's outliers spare the others.

With a row written as ``low + span * u``, where u lies between 0 and 1:

    linear(x) = span * (u @ W.T) + low * W.sum(1) + bias
"""

import torch
from torch import Tensor

from ..ir import Builder, Value
from ..numerics import LEVELS
from .match import Match

_LEAST_SPAN = 1e-30


def ranges(build: Builder, x: Value) -> tuple[Value, Value]:
    """Each row's low end and span. The range includes zero, which keeps the arithmetic well scaled."""
    low = build.op("aten::clamp_max", build.op("aten::amin", x, [-1], True), 0)
    high = build.op("aten::clamp_min", build.op("aten::amax", x, [-1], True), _LEAST_SPAN)
    return low, build.op("aten::sub.Tensor", high, low)


def normalized(build: Builder, x: Value, low: Value, span: Value) -> Value:
    return build.op("aten::div.Tensor", build.op("aten::sub.Tensor", x, low), span)


def round_trip(build: Builder, x: Value) -> Value:
    """What the reference graph feeds to the float op."""
    low, span = ranges(build, x)
    return build.inline(_rounded, normalized(build, x, low, span), low, span, 1 / LEVELS)


def restore(match: Match, products: Value, low: Value, span: Value) -> Value:
    """The layer's result, from ``u @ W.T``, which is overwritten."""
    build, sums = match.build, match.packer.tensor(match.weights[0], "row_sums")
    if match.bias is None:
        y = build.op("aten::mul_.Tensor", products, span)
    else:
        y = build.op("aten::addcmul.out", match.bias, products, span, out=products)
    y = build.op("aten::addcmul_", y, low, sums)
    return build.op("aten::relu_", y) if match.tail else y


def _rounded(unit: Tensor, low: Tensor, span: Tensor, step: float) -> Tensor:
    return low + span * torch.quantize_per_tensor(unit, step, 0, torch.quint8).dequantize()
