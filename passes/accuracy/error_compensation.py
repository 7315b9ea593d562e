"""Rounds each weight so as to make up for the errors of those before it (after GPTQ, Frantar et al. 2022).

A layer's error is ``e @ H @ e`` for a row's rounding errors e and its input's Gram matrix H. Once a
column is rounded, the best change to the remaining ones is read off the Cholesky factor of H's inverse.
That fits the calibration data, so a row keeps its plain rounding unless held-out data shows a gain too.
"""

import torch
from torch import Tensor

from ..bridge import scratch_weights
from ..log import with_progress
from ..ops import table
from ..planning.passes import target_of
from ..program import Program
from ..quant.gram import Gram
from ..quant.rotation import RotatedWeight, Rotation
from ..quant.weight_limits import PAIR_LIMIT, WeightLimits
from ..quant.weights import IntegerView

_MIN_DAMPING = 0.01
# The errors of this many columns are passed on to the later ones at once.
_STEP = 32


def compensate_rounding(program: Program) -> bool:
    """Round weights column by column, and let later columns absorb the error of earlier ones."""
    nodes, changed = program.named_nodes(), False
    users = program.weight_uses()
    for name, (nearest, *_) in with_progress(
        program.weights.items(), "compensating", program.settings.progress
    ):
        gram = program.statistics.grams.get(name)
        if gram is None or users[nearest] > 1:
            continue
        weight_format = program.plan.decisions[name].weight_format
        is_wanted = program.settings.grams or (weight_format is not None and weight_format.bits < 8)
        if not is_wanted or (integers := nearest.integer_view()) is None:
            continue
        op_def, weight = table.describe(nodes[name]), nodes[name].const("weight")
        if gram.columns[-1].stop == weight[0].numel() and all(x.isfinite().all() for x in gram.blocks):
            if isinstance(nearest, RotatedWeight):
                weight, gram = nearest.rotation.of_weight(weight), _rotated(gram, nearest.rotation)
            scheme = program.plan.decisions[name].scheme
            limits = target_of(program).weight_limits(op_def.name, scheme, nodes[name])
            qvalues = program.weight_cache.call(name, _compensated, weight, integers, gram, limits)
            program.weights[name] = [nearest.with_levels(qvalues)]
            scratch_weights.page_out()
            changed = True
    return changed


def _rotated(gram: Gram, rotation: Rotation) -> Gram:
    # Each block of the matrix holds whole blocks of the rotation.
    return gram.mapped(lambda block, columns: Rotation(rotation.factors[columns]).of_gram(block))


def _compensated(weight: Tensor, nearest: IntegerView, gram: Gram, limits: WeightLimits) -> Tensor:
    """The new integers. Columns go in the kernels' own order, so that each pair can be kept in bounds."""
    order = torch.arange(weight[0].numel()).view(weight.shape[1], -1).t().flatten()

    def by_column(x: Tensor) -> Tensor:
        return x.detach().float().expand_as(weight).flatten(1).t()[order]

    # Errors pass between groups, so a whole row is measured in one unit: its largest scale.
    unit = nearest.scale.flatten(1).amax(1)
    exact, scales, qvalues = (
        by_column(weight) / unit,
        by_column(nearest.scale) / unit,
        by_column(nearest.levels),
    )
    zero_points = torch.zeros(len(order), 1) if nearest.zero_point is None else by_column(nearest.zero_point)
    bounds = -nearest.quant_max if nearest.zero_point is None else 0, nearest.quant_max
    # Only a convolution's order differs from its weight's, and its matrix is one block.
    gram = gram.mapped(lambda x, own: x[order[own] - own.start][:, order[own] - own.start])
    for index, own in enumerate(gram.columns):
        held_out = gram.held_out[index] if gram.held_out else torch.zeros_like(gram.blocks[index])
        factor = _inverse_factor(gram.blocks[index] - held_out, gram.rows)
        if factor is not None:
            new = _rounded(exact[own], scales[own], zero_points[own], factor, bounds, limits.bounds_pairs)
            errors = ((each - zero_points[own]) * scales[own] - exact[own] for each in (new, qvalues[own]))
            new_loss, plain_loss = ((held_out @ error * error).sum(0) for error in errors)
            qvalues[own] = torch.where(new_loss <= plain_loss, new, qvalues[own])
    qvalues = qvalues[order.argsort()].t().reshape(weight.shape)
    if limits.bounds_pairs:
        # Odd channel counts pair in a second way too. A row that fails there keeps its plain rounding.
        is_safe = (limits.pairing.bound(qvalues) <= PAIR_LIMIT).view(-1, *[1] * (weight.dim() - 1))
        qvalues = torch.where(is_safe, qvalues, nearest.levels)
    return qvalues.to(torch.int8).contiguous()


def _inverse_factor(block: Tensor, rows: int) -> Tensor | None:
    """The upper Cholesky factor of the inverse. The fewer rows there were, the less the matrix is trusted."""
    block = block.double()
    block.diagonal().add_(max(_MIN_DAMPING, min(len(block) / rows, 1.0)) * block.diagonal().mean())
    lower, has_failed = torch.linalg.cholesky_ex(block)
    return None if has_failed else torch.linalg.cholesky(torch.cholesky_inverse(lower), upper=True).float()


def _rounded(
    exact: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    factor: Tensor,
    bounds: tuple[int, int],
    bounds_pairs: bool,
) -> Tensor:
    """The integers for a matrix that has a row for each column of the weight."""
    columns = exact.clone()
    for start in range(0, len(columns), _STEP):
        stop = min(start + _STEP, len(columns))
        errors = torch.empty(stop - start, columns.shape[1])
        for index in range(start, stop):
            qvalue = (columns[index] / scales[index] + zero_points[index]).round_().clamp_(*bounds)
            if bounds_pairs and index % 2:
                qvalue.clamp_(-PAIR_LIMIT - columns[index - 1], PAIR_LIMIT - columns[index - 1])
            dequantized = (qvalue - zero_points[index]) * scales[index]
            error = errors[index - start] = (columns[index] - dequantized) / factor[index, index]
            columns[index + 1 : stop].addr_(factor[index, index + 1 : stop], error, alpha=-1)
            columns[index] = qvalue
        columns[stop:].addmm_(factor[start:stop, stop:].t(), errors, alpha=-1)
    return columns
