"""Stores weights as uint8 where int8 could saturate in ONNX Runtime.

Without VNNI, x86 adds two products of uint8 and int8 in 16 bits. The kernel for two unsigned factors is
slower, and exact. Only a qconfig's observer leaves a weight wide enough to need it.
"""

import torch
from torch import Tensor

from ..ir import Builder, Constant
from ..ops import kinds
from ..program import Program
from ..quant.qparams import QMAX
from ..quant.weight_limits import PAIR_LIMIT, pair_bound
from ..simplify.dead_code import remove_dead_code
from .dynamic_layers import dynamic_layers, quantized_weight

_INTEGER_LAYERS = kinds.CONVOLUTIONS | {"aten::linear"}


def avoid_saturation(program: Program) -> None:
    # A static layer has no such bound. Its input is clipped at 255, even if it was observed in 7 bits.
    seven_bit_inputs = {layer.node for layer in dynamic_layers(program) if layer.quant_max < QMAX}
    for node in program.walk():
        if node.kind not in _INTEGER_LAYERS or node in seven_bit_inputs:
            continue
        weight = quantized_weight(node)
        if weight is not None and weight.dtype == torch.qint8 and can_saturate(weight.int_repr()):
            node.set_arg("weight", Builder(node).op("aten::dequantize.self", _unsigned(weight)))
    remove_dead_code(program)


def can_saturate(qvalues: Tensor) -> bool:
    """Whether these int8 weights, with output channels first, can saturate on activations of up to 255."""
    return float(pair_bound(qvalues.float()).max()) > PAIR_LIMIT


def _unsigned(weight: Tensor) -> Constant:
    qvalues, ops = (weight.int_repr().int() + 128).to(torch.uint8), torch.ops.aten
    if weight.qscheme() == torch.per_tensor_affine:
        zero_point = weight.q_zero_point() + 128
        return Constant(ops._make_per_tensor_quantized_tensor(qvalues, weight.q_scale(), zero_point))
    qparams = weight.q_per_channel_scales(), weight.q_per_channel_zero_points() + 128
    return Constant(ops._make_per_channel_quantized_tensor(qvalues, *qparams, weight.q_per_channel_axis()))
