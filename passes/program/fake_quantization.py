"""Writes a reference graph's roundings without quantized dtypes, for a target that creates none.

dequantize(quantize_per_tensor(%x, s, z))      fake_quantize_per_tensor_affine(%x, s, z, 0, 255)
"""

from collections.abc import Iterable

from ..ir import Builder, Node
from ..quant.qparams import QMAX


def is_round_trip(node: Node) -> bool:
    """Whether the op dequantizes what jitquant has just quantized. The model's own ops have names."""
    rounding = (
        node.inputs[0].made_by("aten::quantize_per_tensor") if node.kind == "aten::dequantize" else None
    )
    return rounding is not None and not rounding.name and not rounding.overload


def write_in_float(nodes: Iterable[Node]) -> None:
    for node in filter(is_round_trip, nodes):
        rounding = node.inputs[0].node
        arguments = (*rounding.inputs[:3], 0, QMAX)
        node.replace_with(Builder(rounding).op("aten::fake_quantize_per_tensor_affine", *arguments))
        if not rounding.output.users:
            rounding.erase()
