"""Rewrites a reference graph in the ``quantized_decomposed`` ops, as ExecuTorch reads them for XNNPACK."""

import torch

from ..analysis.aliasing import Aliases
from ..backend import input_checks
from ..export.dynamic_layers import BY_SAMPLE, Range, dynamic_layers, quantized_weight
from ..ir import Builder, Constant, Node
from ..ops import geometry, kinds, table, unsupported
from ..ops.traits import Trait
from ..program import Program
from ..quant.qparams import QMAX
from .decomposed import define_ops, dynamic_round_trip, use_decomposed_ops


def rewrite_for_xnnpack(program: Program) -> None:
    define_ops()
    _copy_written_arguments(program)
    for node in program.walk():
        if input_checks.is_check(node):
            # A check for NaN would read each input once more, outside XNNPACK.
            node.erase()
        elif table.has(node, Trait.LAYER):
            _rewrite_layer(node)
        elif node.kind in kinds.MAX_POOLS | kinds.AVERAGE_POOLS and not unsupported.constant_settings(node):
            # ExecuTorch 1.4 needs each of these for every axis.
            windows = [(window.size, window.stride, window.padding) for window in geometry.windows(node)]
            for name, values in zip(
                ("kernel_size", "stride", "padding"), zip(*windows, strict=True), strict=True
            ):
                node.set_arg(name, Constant(list(values)))
        elif node.kind == "aten::hardsigmoid":
            node.replace_with(Builder(node).inline(_hardsigmoid, node.inputs[0]))
    for layer in dynamic_layers(program):
        _scale_each_channel(layer.node)
    use_decomposed_ops(program)
    for node in program.walk():
        if node.kind == "aten::linear":
            _quantize_rows_in_order(node)


def _copy_written_arguments(program: Program) -> None:
    """ExecuTorch would give each argument that the model writes to as one more result."""
    aliases, body = Aliases(program), program.methods["forward"].body
    for argument in body.parameters:
        if argument.is_tensor and aliases.is_written(argument):
            users = argument.users
            argument.replace_uses(Builder(body.start.next).op("aten::clone", argument), users)


def _quantize_rows_in_order(linear: Node) -> None:
    """Have ExecuTorch transpose a channels-last input before it is quantized dynamically, and not after."""
    dequantize = linear.inputs[0].node
    if "dequantize" in dequantize.kind and not isinstance(scale := dequantize.inputs[1], Constant):
        x = scale.node.inputs[0]
        in_order = Builder(scale.node).inline(_in_logical_order, x)
        x.replace_uses(in_order, [scale.node, dequantize.inputs[0].node])


def _in_logical_order(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(x.size()) if x.dim() == 4 else x


def _hardsigmoid(x: torch.Tensor) -> torch.Tensor:
    """XNNPACK runs this as two ops. Torch's decomposition has four, and two casts that it does not run."""
    return torch.nn.functional.hardtanh(x * (1.0 / 6.0) + 0.5, 0.0, 1.0)


def _rewrite_layer(layer: Node) -> None:
    stored = layer.arg("weight").made_by("aten::dequantize")
    weight = stored.inputs[0] if stored else layer.arg("weight")
    if geometry.spatial_axes(layer) == 1 and isinstance(weight, Constant):
        # ExecuTorch adds an axis to the weight in place, once for each layer. The file holds equal data once.
        copy = Constant(weight.data.clone())
        layer.set_arg("weight", Builder(layer).op("aten::dequantize.self", copy) if stored else copy)
    if stored and isinstance(bias := layer.const("bias"), torch.Tensor):
        # ExecuTorch would quantize a shared bias once, for the input scale of the first layer.
        layer.set_arg("bias", Constant(bias.clone()))
    if found := BY_SAMPLE.first(layer.inputs[0]):
        # These ops stand for one range for a whole tensor, but XNNPACK finds one for each sample.
        layer.set_input(0, dynamic_round_trip(Builder(layer), found["x"], Range.TENSOR, QMAX))
        _scale_each_channel(layer)


def _scale_each_channel(layer: Node) -> None:
    """XNNPACK's dynamic kernels take a scale for each output channel, so a single one is repeated."""
    weight = quantized_weight(layer)
    if weight is not None and weight.qscheme() == torch.per_tensor_affine:
        scales, zero_points = (
            torch.tensor([x] * len(weight)) for x in (weight.q_scale(), weight.q_zero_point())
        )
        repeated = torch._make_per_channel_quantized_tensor(
            weight.int_repr(), scales.double(), zero_points, 0
        )
        layer.set_arg("weight", Builder(layer).op("aten::dequantize.self", repeated))
