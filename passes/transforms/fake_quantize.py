"""Respells a reference graph in the ops that torch's ONNX exporter knows.

    dequantize(quantize_per_tensor(%x, s, z))      fake_quantize_per_tensor_affine(%x, s, z, 0, 255)
    dequantize(W8)                                 fake_quantize_per_channel_affine(W, scales, zeros, ...)

Rounding whose scale is found at run time is dropped, which leaves those ops with 8-bit weights only.
"""

import torch

from ..ir import Builder, Constant, Node, Value
from ..numerics import LEVELS
from ..program import Program
from .dead_code import remove_dead_code


def use_fake_quantization(program: Program, activations: bool = True) -> bool:
    """Replace quantized tensors by fake quantization. Without ``activations``, only weights are rounded."""
    changed = False
    for node in program.walk():
        if node.kind == "aten::dequantize" and (rounded := _rounded(node, activations)) is not None:
            node.replace_with(rounded)
            changed = True
    return remove_dead_code(program) or changed


def _rounded(dequantize: Node, activations: bool) -> Value | None:
    build, levels = Builder(dequantize), dequantize.inputs[0]
    if isinstance(levels, Constant):
        return _rounded_weight(build, levels.data) if levels.data.dtype == torch.qint8 else None
    if (quantize := levels.made_by("aten::quantize_per_tensor")) is None:
        return None
    x, scale, zero_point = quantize.inputs[:3]
    if not activations or not isinstance(scale, Constant):
        return x
    return build.op("aten::fake_quantize_per_tensor_affine", x, scale, zero_point, 0, LEVELS)


def _rounded_weight(build: Builder, weight: torch.Tensor) -> Value:
    values = weight.dequantize()
    if weight.qscheme() == torch.per_tensor_affine:
        qparams = weight.q_scale(), weight.q_zero_point()
        return build.op("aten::fake_quantize_per_tensor_affine", values, *qparams, -128, 127)
    scales, zero_points = weight.q_per_channel_scales().float(), weight.q_per_channel_zero_points().int()
    axis = weight.q_per_channel_axis()
    return build.op("aten::fake_quantize_per_channel_affine", values, scales, zero_points, axis, -128, 127)
