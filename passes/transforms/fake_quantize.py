"""Respells a reference graph without quantized tensors, in ops that torch's ONNX exporter knows.

    dequantize(quantize_per_tensor(%x, s, z))      fake_quantize_per_tensor_affine(%x, s, z, 0, 255)
    dequantize(W8)                                 the same values, as a float constant

Rounding whose scale is found at run time is dropped, which leaves those ops with 8-bit weights only.
"""

import torch

from ..ir import Builder, Constant, Node, Value
from ..numerics import LEVELS
from ..program import Program
from .dead_code import remove_dead_code


def use_fake_quantization(program: Program, activations: bool = True) -> bool:
    """Replace quantized tensors by rounded floats. Without ``activations``, only weights are rounded."""
    changed = False
    for node in program.walk():
        if node.kind == "aten::dequantize" and (rounded := _rounded(node, activations)) is not None:
            node.replace_with(rounded)
            changed = True
    return remove_dead_code(program) or changed


def quantized_weights(program: Program) -> list[torch.Tensor]:
    stored = (node.inputs[0] for node in program.walk() if node.kind == "aten::dequantize")
    return [value.data for value in stored if isinstance(value, Constant) and value.data.dtype == torch.qint8]


def _rounded(dequantize: Node, activations: bool) -> Value | None:
    levels = dequantize.inputs[0]
    if isinstance(levels, Constant):
        return Constant(levels.data.dequantize())
    if (quantize := levels.made_by("aten::quantize_per_tensor")) is None:
        return None
    x, scale, zero_point = quantize.inputs[:3]
    if not activations or not isinstance(scale, Constant):
        return x
    return Builder(dequantize).op("aten::fake_quantize_per_tensor_affine", x, scale, zero_point, 0, LEVELS)
