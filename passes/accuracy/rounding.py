"""Rounds each weight so as to make up for the errors of those before it (after GPTQ, Frantar et al. 2022).

A layer's error is ``e @ H @ e`` for a row's rounding errors e and its input's Gram matrix H. Once a
column is rounded, the best change to the remaining ones is read off the Cholesky factor of H's inverse.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ..program import Program
from ..quant.weights import WEIGHT_LIMIT, QuantizedWeight, pair_bound

_DAMPING = 0.01
_BLOCK = 128
_PAIR_LIMIT = 128


def compensate_rounding(program: Program) -> bool:
    """Round weights column by column, and let later columns absorb the error of earlier ones."""
    nodes, changed = program.named_nodes(), False
    users = program.weight_uses()
    for name, (nearest, *_) in program.weights.items():
        gram = program.evidence.grams.get(name)
        if gram is None or not isinstance(nearest, QuantizedWeight) or users[nearest] > 1:
            continue
        weight = nodes[name].const("weight")
        if len(gram) == weight[0].numel() and gram.isfinite().all() and gram.diagonal().any():
            program.weights[name] = [replace(nearest, levels=_levels(weight, nearest, gram))]
            changed = True
    return changed


def _levels(weight: Tensor, nearest: QuantizedWeight, gram: Tensor) -> Tensor:
    """Columns go in the kernels' own order, so that each can be kept from saturating with the last."""
    order = torch.arange(len(gram)).view(weight.shape[1], -1).t().flatten()
    gram = gram[order][:, order].double()
    gram.diagonal().add_(_DAMPING * gram.diagonal().mean())
    spread = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(gram)), upper=True).float()
    columns = (weight.detach().float().flatten(1) / nearest.scale[:, None]).t()[order].contiguous()
    for start in range(0, len(columns), _BLOCK):
        stop = min(start + _BLOCK, len(columns))
        errors = torch.empty(stop - start, columns.shape[1])
        for index in range(start, stop):
            level = columns[index].round().clamp_(-WEIGHT_LIMIT, WEIGHT_LIMIT)
            if index % 2:
                level.clamp_(-_PAIR_LIMIT - columns[index - 1], _PAIR_LIMIT - columns[index - 1])
            error = errors[index - start] = (columns[index] - level) / spread[index, index]
            columns[index + 1 : stop].addr_(spread[index, index + 1 : stop], error, alpha=-1)
            columns[index] = level
        columns[stop:].addmm_(spread[start:stop, stop:].t(), errors, alpha=-1)
    levels = columns[order.argsort()].t().reshape(weight.shape)
    # Odd channel counts pair in a second way too. A row that fails there keeps its plain rounding.
    is_safe = (pair_bound(levels) <= _PAIR_LIMIT).view(-1, *[1] * (weight.dim() - 1))
    return torch.where(is_safe, levels.to(torch.int8), nearest.levels).contiguous()
