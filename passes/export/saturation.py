"""Stores weights in unsigned levels where signed ones could saturate in ONNX Runtime.

Without VNNI, x86 adds two products of uint8 and int8 in 16 bits. The kernel for two unsigned factors is
slower, and exact. Only a qconfig's observer leaves a weight wide enough to need it.
"""

import torch
from torch import Tensor

from ..ir import Builder, Constant, constant
from ..ops import kinds
from ..program import Program
from ..quant.qparams import QMAX
from ..quant.weight_limits import PAIR_LIMIT, pair_bound
from ..simplify.dead_code import remove_dead_code
from .dynamic_layers import dynamic_layers

_INTEGER_PRODUCTS = kinds.CONVOLUTIONS | {"aten::linear"}


def avoid_saturation(program: Program) -> None:
    # A static layer has no such bound. Its input is clipped at 255, even if it was observed in 7 bits.
    seven_bit_inputs = {layer.node for layer in dynamic_layers(program) if layer.top < QMAX}
    for node in program.walk():
        if node.kind not in _INTEGER_PRODUCTS or node in seven_bit_inputs:
            continue
        stored = node.arg("weight").made_by("aten::dequantize")
        weight = constant(stored.inputs[0]) if stored else None
        if isinstance(weight, Tensor) and weight.dtype == torch.qint8 and can_saturate(weight.int_repr()):
            node.set_arg("weight", Builder(node).op("aten::dequantize.self", _unsigned(weight)))
    remove_dead_code(program)


def can_saturate(levels: Tensor) -> bool:
    """For signed levels with output channels first, and activations of up to 255."""
    return float(pair_bound(levels.float()).max()) > PAIR_LIMIT


def _unsigned(weight: Tensor) -> Constant:
    levels, ops = (weight.int_repr().int() + 128).to(torch.uint8), torch.ops.aten
    if weight.qscheme() == torch.per_tensor_affine:
        zero_point = weight.q_zero_point() + 128
        return Constant(ops._make_per_tensor_quantized_tensor(levels, weight.q_scale(), zero_point))
    qparams = weight.q_per_channel_scales(), weight.q_per_channel_zero_points() + 128
    return Constant(ops._make_per_channel_quantized_tensor(levels, *qparams, weight.q_per_channel_axis()))
