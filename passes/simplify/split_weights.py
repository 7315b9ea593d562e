"""Splits linear layers whose weights overlap, so that each row is quantized and stored once.

Attention multiplies by its packed weight whole if query, key and value are one tensor, and by
parts of it if not. Where only a run can tell, the graph holds both::

    %a = aten::linear(%x, W)               %a = aten::cat([linear(%x, W[:n]), linear(%x, W[n:])], -1)
    %b = aten::linear(%y, W[:n])           %b = aten::linear(%y, W[:n])
"""

from collections import defaultdict
from collections.abc import Hashable
from itertools import pairwise

import torch

from ..ir import Builder, Node
from ..program import Program


def split_shared_weights(program: Program) -> bool:
    """Split each linear layer wherever another's rows of the same matrix begin or end."""
    families: dict[Hashable, dict[Node, range]] = defaultdict(dict)
    for node in program.walk():
        if _is_divisible(node):
            weight = node.const("weight")
            first, column = divmod(weight.storage_offset(), weight.shape[1])
            matrix = (weight.untyped_storage().data_ptr(), weight.dtype, weight.shape[1], column)
            families[matrix][node] = range(first, first + len(weight))
    changed = False
    for family in families.values():
        edges = sorted({edge for rows in family.values() for edge in (rows.start, rows.stop)})
        for node, rows in family.items():
            bounds = [edge - rows.start for edge in edges if rows.start <= edge <= rows.stop]
            if len(bounds) > 2:
                _split(node, bounds)
                changed = True
    return changed


def _is_divisible(node: Node) -> bool:
    if node.kind != "aten::linear" or node.overload:
        return False
    weight, bias = node.const("weight"), node.const("bias")
    if not isinstance(weight, torch.Tensor) or weight.layout != torch.strided or bias is ...:
        return False
    is_matrix = weight.dim() == 2 and weight.numel() > 0 and weight.is_contiguous()
    return is_matrix and (bias is None or bias.shape == weight.shape[:1])


def _split(node: Node, bounds: list[int]) -> None:
    build, before = Builder(node), node.prev
    weight, bias = node.const("weight"), node.const("bias")
    parts = [
        build.op("aten::linear", node.inputs[0], weight[low:high], None if bias is None else bias[low:high])
        for low, high in pairwise(bounds)
    ]
    joined = build.op("aten::cat", parts, -1)
    node.share_origin(before)
    node.replace_with(joined)
