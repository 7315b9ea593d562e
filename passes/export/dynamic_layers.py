"""Rewrites dynamic linear layers so that ONNX Runtime multiplies them in integers.

    %u = dequantize(quantize(%x / %span, ...))       %u = dequantize(quantize(%x / %scale, 1.0, 128))
    %y = linear(%span * %u, dequantize(W8), b)       %y = linear(%u, dequantize(W8)) * %scale + b

It does so only where both factors come straight from a dequantize, and its kernel takes one range for a
whole input. So each row's own scale, and any zero point, is applied to the matmul's result.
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


class Range(Enum):
    CENTRED_ROWS = auto()
    ROWS = auto()
    TENSOR = auto()


@dataclass(frozen=True)
class DynamicLayer:
    """A linear layer whose input is ``x``, quantized to values up to ``quant_max``."""

    node: Node
    weight: Tensor
    x: Value
    range: Range
    quant_max: int


def _round_trip(x: Pattern, *qparams: object) -> Pattern:
    return op("aten::dequantize", op("aten::quantize_per_tensor", x, *qparams, ...))


def _over_centred_rows() -> Pattern:
    x = op("aten::detach", operand("x"))
    span = op("aten::clamp_min", op("aten::amax", op("aten::abs", x), [-1], True), per_row.LEAST_SPAN)
    return span * _round_trip(x / span, per_row.SIGNED.scale, per_row.SIGNED.zero_point)


def _over_rows() -> Pattern:
    x = op("aten::detach", operand("x"))
    highest = op("aten::clamp_min", op("aten::amax", x, [-1], True), per_row.LEAST_SPAN)
    lowest = op("aten::clamp_max", op("aten::amin", x, [-1], True), 0)
    scale = op("aten::sub", highest, lowest) / (QMAX - 1)
    low, span = op("aten::floor", lowest / scale) * scale, scale * QMAX
    return span * _round_trip(op("aten::sub", x, low) / span, per_row.UNSIGNED.scale, 0) + low


def _over_samples() -> Pattern:
    scale, zero_point = operand("scale"), operand("zero_point")
    qvalues = _round_trip(op("aten::detach", operand("x")) / scale + zero_point, 1.0, 0)
    return op("aten::sub", qvalues, zero_point) * scale


_BY_ROW = {Range.CENTRED_ROWS: _over_centred_rows(), Range.ROWS: _over_rows()}
BY_SAMPLE = _over_samples()
_BY_TENSOR = _round_trip(operand("x"), operand("scale"))
_CHOSEN_SCALE = op("aten::_choose_qparams_per_tensor", operand("x"), known("reduce_range"))


def quantized_weight(layer: Node) -> Tensor | None:
    """The 8-bit constant that a layer of a reference graph dequantizes as its weight."""
    stored = layer.arg("weight").made_by("aten::dequantize")
    weight = constant(stored.inputs[0]) if stored else None
    return weight if isinstance(weight, Tensor) and weight.dtype in (torch.qint8, torch.quint8) else None


def dynamic_layers(program: Program) -> Iterator[DynamicLayer]:
    """The linear layers of a reference graph that have 8-bit weights and find their range at run time."""
    for node in program.walk():
        if node.kind == "aten::linear" and (weight := quantized_weight(node)) is not None:
            if (quantization := dynamic_quantization(node.inputs[0])) is not None:
                yield DynamicLayer(node, weight, *quantization)


def dynamic_quantization(layer_input: Value) -> tuple[Value, Range, int] | None:
    for range_, pattern in _BY_ROW.items():
        if found := pattern.first(layer_input):
            return found["x"], range_, QMAX
    found = _BY_TENSOR.first(layer_input)
    # The scale is chosen in a branch, which spares an empty tensor.
    branch = found["scale"].made_by("prim::If") if found else None
    if found is None or branch is None:
        return None
    chosen = _CHOSEN_SCALE.first(branch.blocks[0].results[branch.outputs.index(found["scale"])])
    if chosen is None or chosen["x"] is not found["x"]:
        return None
    return found["x"], Range.TENSOR, QMAX // 2 if chosen.const("reduce_range") else QMAX


def remove_dynamic_quantization(program: Program) -> None:
    """Give dynamic layers their inputs as they are, without the work of finding ranges."""
    for layer in dynamic_layers(program):
        layer.node.set_input(0, layer.x)
    for node in program.walk():
        for found in BY_SAMPLE.find(node):
            node.output.replace_uses(found["x"])
    remove_dead_code(program)


def use_integer_matmuls(program: Program) -> None:
    """Rewrite each dynamic linear layer. Those that share an input quantize it once."""
    aliases, shared = Aliases(program), dict[Hashable, list[Value]]()
    unshared = {layer.node for layer in dynamic_layers(program) if aliases.is_written(layer.x)}
    # One at a time, as a layer's input may be the result of the one just replaced.
    for layer in dynamic_layers(program):
        build, node = Builder(layer.node), layer.node
        key = node if node in unshared else (layer.x, layer.range, layer.quant_max, node.block)
        if key not in shared:
            shared[key] = unpacked(build, _quantized_input(build, layer))
        qvalues, scale, *zero_points = shared[key]
        y = build.op("aten::linear", qvalues, node.arg("weight"))
        for zero_point in zero_points:
            sums = layer.weight.dequantize().sum(1)
            y = build.op("aten::sub.Tensor", y, build.op("aten::mul.Tensor", zero_point, sums))
        y = build.op("aten::mul.Tensor", y, scale)
        bias = node.arg("bias")
        node.replace_with(y if constant(bias) is None else build.op("aten::add.Tensor", y, bias))
    remove_dead_code(program)


def _quantized_input(build: Builder, layer: DynamicLayer) -> Value:
    """A tuple of the input's quantized values as floats, their scale, and any zero point."""
    # The exporter has to be told the dtype again after a loop. The runtime drops the cast.
    x = build.op("aten::to.dtype", layer.x, torch.float32)
    if layer.range is Range.CENTRED_ROWS:
        return build.inline(_levels_of_centred_rows, x, per_row.LEAST_SPAN)
    if layer.range is Range.ROWS:
        return build.inline(_levels_of_rows, x, per_row.LEAST_SPAN)
    return build.inline(_levels_of_tensor, x, per_row.LEAST_SPAN, layer.quant_max)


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
