"""Respells dynamic linear layers so that ONNX Runtime multiplies them in integers.

    %u = dequantize(quantize(%x / %span, ...))       %u = dequantize(quantize(%x / %step, 1.0, 128))
    %y = linear(%span * %u, dequantize(W8), b)       %y = linear(%u, dequantize(W8)) * %step + b

It does so only where both factors come straight from a dequantize, and its kernel takes one range for a
whole input. So each row's own step, and any zero point, is applied to the product.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from ..analysis.aliasing import Aliases
from ..backend import per_row
from ..ir import Builder, Node, Value, constant
from ..ir.patterns import Pattern, known, op, operand
from ..ops.composite_table import unpacked
from ..program import Program
from ..quant.qparams import QMAX
from ..simplify.dead_code import remove_dead_code

_LEAST_SPAN = 1e-30


class _Range(Enum):
    CENTRED_ROWS = auto()
    ROWS = auto()
    TENSOR = auto()


@dataclass(frozen=True)
class DynamicLayer:
    """A linear layer whose input is ``x``, rounded to levels up to ``top``."""

    node: Node
    weight: Tensor
    x: Value
    range: _Range
    top: int


def _round_trip(x: Pattern, *qparams: object) -> Pattern:
    return op("aten::dequantize", op("aten::quantize_per_tensor", x, *qparams, ...))


def _over_centred_rows() -> Pattern:
    x = op("aten::detach", operand("x"))
    span = op("aten::clamp_min", op("aten::amax", op("aten::abs", x), [-1], True), _LEAST_SPAN)
    return span * _round_trip(x / span, per_row.SIGNED.scale, per_row.SIGNED.zero_point)


def _over_rows() -> Pattern:
    x = op("aten::detach", operand("x"))
    highest = op("aten::clamp_min", op("aten::amax", x, [-1], True), _LEAST_SPAN)
    lowest = op("aten::clamp_max", op("aten::amin", x, [-1], True), 0)
    step = op("aten::sub", highest, lowest) / (QMAX - 1)
    low, span = op("aten::floor", lowest / step) * step, step * QMAX
    return span * _round_trip(op("aten::sub", x, low) / span, per_row.UNSIGNED.scale, 0) + low


def _over_samples() -> Pattern:
    step, zero_point = operand("step"), operand("zero_point")
    levels = _round_trip(op("aten::detach", operand("x")) / step + zero_point, 1.0, 0)
    return op("aten::sub", levels, zero_point) * step


_BY_ROW = {_Range.CENTRED_ROWS: _over_centred_rows(), _Range.ROWS: _over_rows()}
_BY_SAMPLE = _over_samples()
_BY_TENSOR = _round_trip(operand("x"), operand("scale"))
_CHOSEN_SCALE = op("aten::_choose_qparams_per_tensor", operand("x"), known("reduce_range"))


def dynamic_layers(program: Program) -> Iterator[DynamicLayer]:
    """The linear layers of a reference graph that have 8-bit weights and find their range at run time."""
    for node in program.walk():
        stored = node.arg("weight").made_by("aten::dequantize") if node.kind == "aten::linear" else None
        weight = constant(stored.inputs[0]) if stored else None
        if isinstance(weight, Tensor) and weight.dtype in (torch.qint8, torch.quint8):
            if (rounding := _rounding(node.inputs[0])) is not None:
                yield DynamicLayer(node, weight, *rounding)


def _rounding(rounded: Value) -> tuple[Value, _Range, int] | None:
    for range_, pattern in _BY_ROW.items():
        if found := pattern.first(rounded):
            return found["x"], range_, QMAX
    found = _BY_TENSOR.first(rounded)
    # The scale is chosen in a branch, which spares an empty tensor.
    branch = found["scale"].made_by("prim::If") if found else None
    if found is None or branch is None:
        return None
    chosen = _CHOSEN_SCALE.first(branch.blocks[0].results[branch.outputs.index(found["scale"])])
    if chosen is None or chosen["x"] is not found["x"]:
        return None
    return found["x"], _Range.TENSOR, QMAX // 2 if chosen.const("reduce_range") else QMAX


def remove_dynamic_rounding(program: Program) -> None:
    """Give dynamic layers their inputs as they are, without the work of finding ranges."""
    for layer in dynamic_layers(program):
        layer.node.set_input(0, layer.x)
    for node in program.walk():
        for found in _BY_SAMPLE.find(node):
            node.output.replace_uses(found["x"])
    remove_dead_code(program)


def use_integer_matmuls(program: Program) -> None:
    """Respell each dynamic linear layer. Those that share an input round it once."""
    aliases, shared = Aliases(program), dict[Hashable, list[Value]]()
    unshared = {layer.node for layer in dynamic_layers(program) if aliases.is_written(layer.x)}
    # One at a time, as a layer's input may be the result of the one just replaced.
    for layer in dynamic_layers(program):
        build, node = Builder(layer.node), layer.node
        key = node if node in unshared else (layer.x, layer.range, layer.top, node.block)
        if key not in shared:
            shared[key] = unpacked(build, _levels(build, layer))
        levels, step, *zero_points = shared[key]
        y = build.op("aten::linear", levels, node.arg("weight"))
        for zero_point in zero_points:
            sums = layer.weight.dequantize().sum(1)
            y = build.op("aten::sub.Tensor", y, build.op("aten::mul.Tensor", zero_point, sums))
        y = build.op("aten::mul.Tensor", y, step)
        bias = node.arg("bias")
        node.replace_with(y if constant(bias) is None else build.op("aten::add.Tensor", y, bias))
    remove_dead_code(program)


def _levels(build: Builder, layer: DynamicLayer) -> Value:
    """A tuple of the input's levels as floats, their step and, unless it is 0, their zero point."""
    # The exporter has to be told the dtype again after a loop. The runtime drops the cast.
    x = build.op("aten::to.dtype", layer.x, torch.float32)
    if layer.range is _Range.CENTRED_ROWS:
        return build.inline(_levels_of_centred_rows, x, _LEAST_SPAN)
    if layer.range is _Range.ROWS:
        return build.inline(_levels_of_rows, x, _LEAST_SPAN)
    return build.inline(_levels_of_tensor, x, _LEAST_SPAN, layer.top)


def _levels_of_centred_rows(x: Tensor, least: float) -> tuple[Tensor, Tensor]:
    # Two reductions and a product take less time than the magnitudes, one reduction and a quotient.
    largest = torch.maximum(x.amax([-1], keepdim=True), -x.amin([-1], keepdim=True))
    step = largest.clamp_min(least) / 127.0
    return torch.fake_quantize_per_tensor_affine(x * step.reciprocal(), 1.0, 128, 0, 255), step


def _levels_of_rows(x: Tensor, least: float) -> tuple[Tensor, Tensor, Tensor]:
    below = -x.amin([-1], keepdim=True).clamp_max(0.0)
    step = (x.amax([-1], keepdim=True).clamp_min(least) + below) / 254.0
    zero_point = (below / step).ceil()
    levels = torch.fake_quantize_per_tensor_affine(x * step.reciprocal() + zero_point, 1.0, 0, 0, 255)
    return levels, step, zero_point


def _levels_of_tensor(x: Tensor, least: float, top: int) -> tuple[Tensor, Tensor, Tensor]:
    below = -x.min().clamp_max(0.0)
    step = (x.max().clamp_min(least) + below) / top
    zero_point = (below / step).round()
    levels = torch.fake_quantize_per_tensor_affine(x * step.reciprocal() + zero_point, 1.0, 0, 0, top)
    return levels, step, zero_point
