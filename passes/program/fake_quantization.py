"""Writes a reference graph without quantized dtypes, for a target that creates none.

dequantize(quantize_per_tensor(%x, s, z))      fake_quantize_per_tensor_affine(%x, s, z, 0, 255)
"""

from collections.abc import Iterable

from ..ir import Builder, Node
from ..quant.qparams import QMAX


def is_round_trip(node: Node) -> bool:
    """Whether the op dequantizes what jitquant has just quantized. The model's own ops have names."""
    if node.kind != "aten::dequantize":
        return False
    quantize = node.inputs[0].node
    return quantize.kind == "aten::quantize_per_tensor" and not quantize.name and not quantize.overload


def write_in_float(nodes: Iterable[Node]) -> None:
    for node in filter(is_round_trip, nodes):
        quantize = node.inputs[0].node
        arguments = (*quantize.inputs[:3], 0, QMAX)
        node.replace_with(Builder(quantize).op("aten::fake_quantize_per_tensor_affine", *arguments))
        if not quantize.output.users:
            quantize.erase()
