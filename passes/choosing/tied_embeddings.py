"""Finds the linear layers whose weight is an embedding table, as a language model's head often is."""

import torch
from torch import Tensor

from ..ir import Node
from ..ir.data import identity
from ..ops import channel_axes, table
from ..program import Program
from ..quant.precision import Scheme


def tie_tables(program: Program) -> bool:
    """Tie each embedding to the weights that equal it, where the target can then store it once."""
    if program.target is None or not program.target.takes_rows("embedding", Scheme.WEIGHT_ONLY):
        return False
    weights = {node: weight for node in program.walk() if (weight := _matrix(node)) is not None}
    embeddings, changed = [node for node in weights if table.describe(node).is_embedding], False
    for node, weight in weights.items():
        tied = next((each for each in embeddings if _are_equal(each.const("weight"), weight)), node)
        if identity(tied.const("weight")) != identity(weight):
            node.set_arg("weight", tied.arg("weight"))
            changed = True
    return changed


def _matrix(node: Node) -> Tensor | None:
    is_reader = table.describe(node).is_embedding or channel_axes.is_linear(node)
    weight = node.const("weight") if is_reader else None
    return weight if isinstance(weight, Tensor) and weight.layout == torch.strided else None


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and (identity(first) == identity(second) or torch.equal(first, second))
