"""Stores rounded tables as bytes, and makes floats only of the rows that are looked up.

    %y = embedding(T, %ids)        %1 = float(embedding(T8, %ids)) * embedding(step, %ids)
                                   %y = %1 + embedding(low, %ids)

A reference graph holds a rounded table as floats, so its levels are found again from the values.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ..ir import Builder, Node
from ..ir.data import identity
from ..program import Program
from ..quant.qparams import QMAX

# How far from its level a value may lie, in steps. Those of a table that was never rounded go up to 0.5.
_TOLERANCE = 0.01
# A narrower row takes no more room in floats than with its step and its lowest value.
_LEAST_WIDTH = 3


class _Table(NamedTuple):
    levels: Tensor
    step: Tensor
    low: Tensor


def quantized_embeddings(program: Program) -> dict[Node, _Table]:
    """Each lookup in a table whose rows have at most 256 evenly spaced values, with the table as levels."""
    tables: dict[Hashable, _Table | None] = {}
    lookups = {}
    for node in program.walk():
        weight = node.const("weight") if _is_lookup(node) else None
        if isinstance(weight, Tensor):
            if identity(weight) not in tables:
                tables[identity(weight)] = _as_levels(weight)
            if (table := tables[identity(weight)]) is not None:
                lookups[node] = table
    return lookups


def use_integer_embeddings(program: Program) -> None:
    for node, table in quantized_embeddings(program).items():
        build, indices = Builder(node), node.arg("indices")
        if node.kind == "aten::embedding":
            node.replace_with(build.inline(_rows, indices, *table))
        else:
            # The bags are then drawn from the rows that were looked up, in their order.
            node.set_arg("weight", build.inline(_rows, indices, *table))
            node.set_arg("indices", build.inline(_places, indices))


def _is_lookup(node: Node) -> bool:
    if node.kind == "aten::embedding_bag":
        return not node.has_arg("padding_idx") or node.const("padding_idx") is None
    return node.kind == "aten::embedding"


def _as_levels(table: Tensor) -> _Table | None:
    if table.dtype != torch.float32 or table.dim() != 2 or table.shape[1] < _LEAST_WIDTH:
        return None
    low, high = table.detach().aminmax(dim=1, keepdim=True)
    step = (high - low) / QMAX
    places = (table.detach() - low).div_(step.where(step > 0, 1.0))
    levels = places.round()
    # Far from zero, floats are too coarse to hit a level.
    coarseness = 2 * torch.finfo(table.dtype).eps * torch.maximum(-low, high)
    errors = places.sub_(levels).abs_().amax(1, keepdim=True) * step
    if not bool((errors <= _TOLERANCE * step + coarseness).all()):
        return None
    return _Table(levels.to(torch.uint8), step, low)


def _rows(indices: Tensor, levels: Tensor, step: Tensor, low: Tensor) -> Tensor:
    scaled = torch.embedding(levels, indices).float() * torch.embedding(step, indices)
    return scaled + torch.embedding(low, indices)


def _places(indices: Tensor) -> Tensor:
    return torch.arange(indices.size(0))
