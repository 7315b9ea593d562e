"""Rounds each weight so as to make up for the errors of those before it (after GPTQ, Frantar et al. 2022).

A layer's error is ``e @ H @ e`` for a row's rounding errors e and its input's Gram matrix H. Once a
column is rounded, the best change to the remaining ones is read off the Cholesky factor of H's inverse.
"""

import torch
from torch import Tensor

from ..ops import table
from ..planning.passes import target_of
from ..program import Program
from ..quant.rotation import RotatedWeight
from ..quant.weight_limits import PAIR_LIMIT, WeightLimits
from ..quant.weights import IntegerView

_DAMPING = 0.01
_BLOCK = 128


def compensate_rounding(program: Program) -> bool:
    """Round weights column by column, and let later columns absorb the error of earlier ones."""
    nodes, changed = program.named_nodes(), False
    users = program.weight_uses()
    for name, (nearest, *_) in program.weights.items():
        gram = program.statistics.grams.get(name)
        if gram is None or users[nearest] > 1:
            continue
        if (integers := nearest.integer_view()) is None:
            continue
        op_def, weight = table.describe(nodes[name]), nodes[name].const("weight")
        if len(gram) == weight[0].numel() and gram.isfinite().all() and gram.diagonal().any():
            if isinstance(nearest, RotatedWeight):
                weight, gram = nearest.rotation.of_weight(weight), nearest.rotation.of_gram(gram)
            scheme = program.plan.decisions[name].scheme
            limits = target_of(program).weight_limits(op_def.name, scheme, nodes[name])
            qvalues = program.weight_cache.call(name, _compensated, weight, integers, gram, limits)
            program.weights[name] = [nearest.with_levels(qvalues)]
            changed = True
    return changed


def _compensated(weight: Tensor, nearest: IntegerView, gram: Tensor, limits: WeightLimits) -> Tensor:
    """The new integers. Columns go in the kernels' own order, so that each pair can be kept in bounds."""
    order = torch.arange(len(gram)).view(weight.shape[1], -1).t().flatten()
    gram = gram[order][:, order].double()
    gram.diagonal().add_(_DAMPING * gram.diagonal().mean())
    cholesky = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(gram)), upper=True).float()
    # Errors pass between groups, so a whole row is measured in one unit: its largest scale.
    row_scales = nearest.scale.flatten(1)
    unit = row_scales.amax(1, keepdim=True)
    scales = (row_scales / unit).t().expand(len(order), -1)[order]
    columns = (weight.detach().float().flatten(1) / unit).t()[order].contiguous()
    quant_min, zero_points = -nearest.quant_max, torch.zeros(len(order), 1)
    if nearest.zero_point is not None:
        quant_min, zero_points = 0, nearest.zero_point.flatten(1).t()[order]
    for start in range(0, len(columns), _BLOCK):
        stop = min(start + _BLOCK, len(columns))
        errors = torch.empty(stop - start, columns.shape[1])
        for index in range(start, stop):
            qvalue = (columns[index] / scales[index] + zero_points[index]).round_()
            qvalue.clamp_(quant_min, nearest.quant_max)
            if limits.bounds_pairs and index % 2:
                qvalue.clamp_(-PAIR_LIMIT - columns[index - 1], PAIR_LIMIT - columns[index - 1])
            dequantized = (qvalue - zero_points[index]) * scales[index]
            error = errors[index - start] = (columns[index] - dequantized) / cholesky[index, index]
            columns[index + 1 : stop].addr_(cholesky[index, index + 1 : stop], error, alpha=-1)
            columns[index] = qvalue
        columns[stop:].addmm_(cholesky[start:stop, stop:].t(), errors, alpha=-1)
    qvalues = columns[order.argsort()].t().reshape(weight.shape)
    if limits.bounds_pairs:
        # Odd channel counts pair in a second way too. A row that fails there keeps its plain rounding.
        is_safe = (limits.pairing.bound(qvalues) <= PAIR_LIMIT).view(-1, *[1] * (weight.dim() - 1))
        qvalues = torch.where(is_safe, qvalues, nearest.levels)
    return qvalues.to(torch.int8).contiguous()
