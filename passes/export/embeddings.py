"""Stores quantized embeddings as bytes, and dequantizes only the rows that are looked up.

    %y = embedding(T, %ids)        %1 = float(embedding(T8, %ids)) * embedding(scale, %ids)
                                   %y = %1 + embedding(low, %ids)

A reference graph holds a quantized embedding as floats, so the integers are recovered from those.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ..ir import Builder, Node
from ..ir.data import identity
from ..program import Program
from ..quant.qparams import QMAX

# How far from an integer a value may lie, in units of the scale. An unquantized weight goes up to 0.5.
_TOLERANCE = 0.01
# A narrower row takes no more room in floats than with its scale and its lowest value.
_MIN_WIDTH = 3


class _Quantized(NamedTuple):
    qvalues: Tensor
    scale: Tensor
    low: Tensor


def quantized_embeddings(program: Program) -> dict[Node, _Quantized]:
    """Each lookup in a weight whose rows have at most 256 evenly spaced values, with that weight as bytes."""
    recovered: dict[Hashable, _Quantized | None] = {}
    lookups = {}
    for node in program.walk():
        weight = node.const("weight") if _is_lookup(node) else None
        if isinstance(weight, Tensor):
            if identity(weight) not in recovered:
                recovered[identity(weight)] = _recovered(weight)
            if (quantized := recovered[identity(weight)]) is not None:
                lookups[node] = quantized
    return lookups


def use_integer_embeddings(program: Program) -> None:
    for node, quantized in quantized_embeddings(program).items():
        build, indices = Builder(node), node.arg("indices")
        if node.kind == "aten::embedding":
            node.replace_with(build.inline(_rows, indices, *quantized))
        else:
            # The bags are then drawn from the rows that were looked up, in their order.
            node.set_arg("weight", build.inline(_rows, indices, *quantized))
            node.set_arg("indices", build.inline(_places, indices))


def _is_lookup(node: Node) -> bool:
    if node.kind == "aten::embedding_bag":
        return not node.has_arg("padding_idx") or node.const("padding_idx") is None
    return node.kind == "aten::embedding"


def _recovered(weight: Tensor) -> _Quantized | None:
    if weight.dtype != torch.float32 or weight.dim() != 2 or weight.shape[1] < _MIN_WIDTH:
        return None
    low, high = weight.detach().aminmax(dim=1, keepdim=True)
    scale = (high - low) / QMAX
    scaled = (weight.detach() - low).div_(scale.where(scale > 0, 1.0))
    qvalues = scaled.round()
    # Far from zero, floats are too coarse to hold a quantized value exactly.
    coarseness = 2 * torch.finfo(weight.dtype).eps * torch.maximum(-low, high)
    errors = scaled.sub_(qvalues).abs_().amax(1, keepdim=True) * scale
    if not bool((errors <= _TOLERANCE * scale + coarseness).all()):
        return None
    return _Quantized(qvalues.to(torch.uint8), scale, low)


def _rows(indices: Tensor, levels: Tensor, step: Tensor, low: Tensor) -> Tensor:
    scaled = torch.embedding(levels, indices).float() * torch.embedding(step, indices)
    return scaled + torch.embedding(low, indices)


def _places(indices: Tensor) -> Tensor:
    return torch.arange(indices.size(0))
