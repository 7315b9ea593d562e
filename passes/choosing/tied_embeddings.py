"""Finds the linear layers whose weight is an embedding table, as a language model's head often is."""

import torch
from torch import Tensor

from ..ir import Node
from ..ir.data import identity
from ..ops import channel_axes, table
from ..program import Program
from ..quant.precision import Scheme


def tie_tables(program: Program) -> bool:
    """Make one tensor of a table and each weight that equals it, where the target can then store it once."""
    if program.target is None or not program.target.takes_rows("embedding", Scheme.WEIGHT_ONLY):
        return False
    changed = False
    tables = [
        node for node in program.walk() if table.describe(node).is_embedding and _matrix(node) is not None
    ]
    for node in program.walk():
        is_reader = table.describe(node).is_embedding or channel_axes.is_linear(node)
        if not is_reader or (weight := _matrix(node)) is None:
            continue
        twin = next((each for each in tables if _are_equal(each.const("weight"), weight)), node)
        if identity(twin.const("weight")) != identity(weight):
            node.set_arg("weight", twin.arg("weight"))
            changed = True
    return changed


def _matrix(node: Node) -> Tensor | None:
    weight = node.const("weight")
    return weight if isinstance(weight, Tensor) and weight.layout == torch.strided else None


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return identity(first) == identity(second) or torch.equal(first, second)
