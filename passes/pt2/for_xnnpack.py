"""Rewrites a reference graph in the ``quantized_decomposed`` ops, as ExecuTorch reads them for XNNPACK."""

import torch

from ..backend import input_checks
from ..export.dynamic_layers import BY_SAMPLE, Range, dynamic_layers, quantized_weight
from ..ir import Builder, Constant, Node
from ..ops import table
from ..ops.traits import Trait
from ..program import Program
from ..quant.qparams import QMAX
from .decomposed import define_ops, dynamic_round_trip, use_decomposed_ops


def rewrite_for_xnnpack(program: Program) -> None:
    define_ops()
    for node in program.walk():
        if input_checks.is_check(node):
            # A check for NaN would read each input once more, outside XNNPACK.
            node.erase()
        elif table.has(node, Trait.LAYER) and quantized_weight(node) is not None:
            _rewrite_layer(node)
        elif node.kind == "aten::hardsigmoid":
            node.replace_with(Builder(node).inline(_hardsigmoid, node.inputs[0]))
    for layer in dynamic_layers(program):
        _scale_each_channel(layer.node)
    use_decomposed_ops(program)


def _hardsigmoid(x: torch.Tensor) -> torch.Tensor:
    """XNNPACK runs this as two ops. Torch's decomposition has four, and two casts that it does not run."""
    return torch.nn.functional.hardtanh(x * (1.0 / 6.0) + 0.5, 0.0, 1.0)


def _rewrite_layer(layer: Node) -> None:
    if isinstance(bias := layer.const("bias"), torch.Tensor):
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
