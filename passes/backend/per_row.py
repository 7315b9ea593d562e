"""Dynamic quantization with a range for each row, so that one token's outliers spare the others.

With a row written as ``low + span * u``:

    linear(x) = span * (u @ W.T) + low * W.sum(1) + bias

u lies between 0 and 1. For rows that are centred on zero, it lies between -1 and 1 and there is no
``low``, which saves a pass over the input and one over the result.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..ir import Builder, Constant, Value
from ..ops import table
from ..ops.traits import Trait
from ..quant.qparams import QMAX, QParams
from ..quant.rotation import Rotation
from .match import Match

UNSIGNED = QParams(1 / QMAX, 0)
SIGNED = QParams(1 / 127, 128)

LEAST_SPAN = 1e-30
# The fused kernel's scale is at least 6.1e-5, which gives a row of this RMS an SQNR of 40 dB.
_MIN_FUSED_RMS = 0.002


@dataclass(frozen=True)
class Rows:
    x: Value
    low: Value | None
    span: Value

    @classmethod
    def of(cls, build: Builder, x: Value, is_rotated: bool = False) -> "Rows":
        """The rows of ``x`` with their ranges. Each includes zero, which keeps the arithmetic well scaled."""
        centred, x = is_rotated or is_centred(x), build.op("aten::detach", x)
        high = build.op("aten::amax", build.op("aten::abs", x) if centred else x, [-1], True)
        high = build.op("aten::clamp_min", high, LEAST_SPAN)
        if centred:
            return cls(x, None, high)
        low = build.op("aten::clamp_max", build.op("aten::amin", x, [-1], True), 0)
        # Zero must be exact. Otherwise all of a sparse row's zeros get one error, which the weights add up.
        scale = build.op("aten::div.Scalar", build.op("aten::sub.Tensor", high, low), QMAX - 1)
        qmin = build.op("aten::floor", build.op("aten::div.Tensor", low, scale))
        return cls(x, build.op("aten::mul.Tensor", qmin, scale), build.op("aten::mul.Scalar", scale, QMAX))

    @property
    def qparams(self) -> QParams:
        """The qparams of u, the normalized rows."""
        return SIGNED if self.low is None else UNSIGNED

    def normalized(self, build: Builder) -> Value:
        shifted = self.x if self.low is None else build.op("aten::sub.Tensor", self.x, self.low)
        return build.op("aten::div.Tensor", shifted, self.span)

    def restore(self, match: Match, y: Value) -> Value:
        """The layer's result, from ``u @ W.T``, which is overwritten."""
        build, span = match.build, self.span
        if self.low is None:
            # This makes NaN of an infinite span. An activation could make plausible numbers of infinities.
            span = build.op("aten::add.Tensor", span, span, alpha=0)
        if match.bias is None:
            y = build.op("aten::mul_.Tensor", y, span)
        else:
            y = build.op("aten::addcmul.out", match.bias, y, span, out=y)
        if self.low is not None:
            y = build.op("aten::addcmul_", y, self.low, match.packer.tensor(match.weights[0], "row_sums"))
        return build.op("aten::relu_", y) if match.tail else y


def scaled(build: Builder, y: Value, scales: Tensor | None) -> Value:
    """A matmul's result, times any channel scales that were kept out of the kernel."""
    return y if scales is None else build.op("aten::mul_.Tensor", y, scales)


def epilogue(match: Match, y: Value) -> Value:
    """Apply the layer's bias and any fused ReLU to a float matmul's result, in place."""
    y = y if match.bias is None else match.build.op("aten::add_.Tensor", y, match.bias)
    return match.build.op("aten::relu_", y) if match.tail else y


def unless_one_row(
    match: Match, many_rows: Callable[[Match], Value], packed: Value, scales: Tensor | None = None
) -> Value:
    """The result of ``many_rows``, or for a single row that of the fused kernel, whose one range is then
    the row's. ``packed`` is the weight for that kernel, without the bias and ``scales``."""
    x, (weight,) = match.node.inputs[0], match.weights

    def one_row(build: Builder) -> Value:
        y = scaled(build, build.op("quantized::linear_dynamic", x, packed), scales)
        return epilogue(replace(match, build=build), y)

    needs_ranges = match.build.inline(_needs_ranges, x, _MIN_FUSED_RMS * math.sqrt(weight.shape[1]))
    return match.build.choose(needs_ranges, lambda build: many_rows(replace(match, build=build)), one_row)


def _needs_ranges(x: Tensor, least_norm: float) -> bool:
    """The fused kernel takes no vector, no inf or NaN, and no row that its finest step is too coarse for."""
    if x.dim() < 2 or x.numel() != x.size(-1):
        return True
    norm = float(torch.linalg.vector_norm(x))
    return not (norm > least_norm and norm < 1e18)


def round_trip(build: Builder, x: Value, rotation: Rotation | None) -> Value:
    """What the reference graph feeds to the float op. With a rotation, the rows stay rotated."""
    x = x if rotation is None else rotated(build, x, rotation)
    rows = Rows.of(build, x, is_rotated=rotation is not None)
    y = build.inline(_rounded, rows.normalized(build), rows.span, rows.qparams.scale, rows.qparams.zero_point)
    return y if rows.low is None else build.op("aten::add.Tensor", y, rows.low)


def symmetric_round_trip(build: Builder, x: Value, rotation: Rotation | None) -> Value:
    """``round_trip`` for a kernel with ``takes_rows``. It uses no quantized dtypes."""
    x = build.op("aten::detach", x) if rotation is None else rotated(build, x, rotation)
    return build.inline(rounded_by_magnitude, x, LEAST_SPAN)


def rotated(build: Builder, x: Value, rotation: Rotation) -> Value:
    """The Hadamard rotation of the rows of ``x``. It uses matmuls, which take few calls and no branch."""
    flipped = build.op("aten::mul.Tensor", build.op("aten::detach", x), rotation.factors)
    (block, remainder), width = rotation.blocks, len(rotation.factors)
    whole = width - len(remainder)

    def times(values: Value, matrix: Tensor) -> Value:
        return build.op("aten::matmul", build.op("aten::reshape", values, [-1, len(matrix)]), matrix)

    if whole in (0, width):
        return build.op("aten::view_as", times(flipped, block if whole else remainder), flipped)
    matrix = build.op("aten::reshape", flipped, [-1, width])
    first, last = (build.op("aten::slice.Tensor", matrix, 1, *ends) for ends in ((0, whole), (whole, width)))
    parts = [build.op("aten::reshape", times(first, block), [-1, whole]), times(last, remainder)]
    return build.op("aten::view_as", build.op("aten::cat", parts, 1), flipped)


def rounded_by_magnitude(x: Tensor, least: float) -> Tensor:
    largest = x.abs().amax([-1], keepdim=True).clamp_min(least)
    return (x * (127.0 / largest)).round() * (largest / 127.0)


def is_centred(x: Value) -> bool:
    """Whether the value comes from a norm or from attention, rather than from an activation."""
    node = x.node
    while (
        table.has(node, Trait.VIEW)
        or node.kind == "aten::contiguous"
        or (node.kind == "aten::mul" and isinstance(node.inputs[1], Constant))
    ):
        node = node.inputs[0].node
    return table.has(node, Trait.CENTRED)


def _rounded(unit: Tensor, span: Tensor, scale: float, zero_point: int) -> Tensor:
    return span * torch.quantize_per_tensor(unit, scale, zero_point, torch.quint8).dequantize()
