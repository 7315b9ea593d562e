"""Rounds the taps of each convolution window so that their errors cancel (after SQuant, Guo et al. 2022).

Neighbouring pixels are alike, so what counts most is the sum of a window's errors. Where that
exceeds half the scale, the taps that were closest to a tie are rounded the other way.
"""

import torch
from torch import Tensor

from ..ops import channel_axes
from ..program import Program
from ..quant.weights import IntegerView


def balance_windows(program: Program) -> bool:
    """Keep the summed rounding error of each convolution window within half the scale."""
    nodes, changed = program.named_nodes(), False
    users = program.weight_uses()
    for name, (nearest, *_) in program.weights.items():
        node = nodes[name]
        if not channel_axes.is_plain_layer(node) or program.requests[name].from_qconfig or users[nearest] > 1:
            continue
        integers = nearest.integer_view() if len(nearest.shape) > 2 else None
        if integers is not None and integers.levels[0, 0].numel() > 1:
            program.weights[name] = [nearest.with_levels(_balanced(node.const("weight"), integers))]
            changed = True
    return changed


def _balanced(weight: Tensor, nearest: IntegerView) -> Tensor:
    """The new integers. Each is within 1 of its scaled weight, so no pair comes to saturate."""
    qvalues = nearest.levels.flatten(2)
    errors = qvalues - (weight.detach().float() / nearest.scale).flatten(2)
    excess = errors.sum(2, keepdim=True).round()
    ranks = (errors * excess.sign()).argsort(dim=2, descending=True, stable=True).argsort(dim=2)
    flipped = qvalues - (ranks < excess.abs()) * excess.sign()
    return flipped.clamp_(-nearest.quant_max, nearest.quant_max).to(torch.int8).view(weight.shape)
