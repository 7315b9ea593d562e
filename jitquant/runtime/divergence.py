"""The KL divergence between the distributions that two models' logits stand for.

SQNR misleads on logits. It counts an offset that softmax drops as signal, and the many unlikely classes
as much as the few that matter.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

# Rows that spread wider than this are amounts: their softmax is all or nothing.
_WIDEST_SPREAD = 12.0


@dataclass(frozen=True)
class Divergence:
    """Means over rows, in nats. ``from_uniform`` is the divergence of a model that knows nothing."""

    kl: float
    from_uniform: float

    @classmethod
    def between(cls, pairs: Iterable[tuple[Tensor, Tensor]]) -> "Divergence":
        kl = from_uniform = rows = 0.0
        for expected, actual in pairs:
            wanted, given = expected.float().log_softmax(-1), actual.float().log_softmax(-1)
            chances = wanted.exp()
            # A masked class has no chance, and a row that is all masked has NaN.
            is_possible = chances > 0
            terms = torch.where(is_possible, chances * (wanted - given), 0)
            kl += float(terms.sum(-1).nan_to_num(math.inf, math.inf).sum())
            terms = torch.where(is_possible, chances * (wanted + math.log(wanted.shape[-1])), 0)
            from_uniform += float(terms.sum())
            rows += wanted.numel() // wanted.shape[-1]
        return cls(max(kl, 0) / max(rows, 1), max(from_uniform, 0) / max(rows, 1))


def are_logits(values: Tensor, widths: Collection[int]) -> bool:
    """Whether an output is taken for logits, given the widths of the layers that may give some."""
    if not (values.is_floating_point() and values.dim() and values.numel()):
        return False
    if values.shape[-1] < 2 or values.shape[-1] not in widths:
        return False
    rows = values.reshape(-1, values.shape[-1])
    rows = rows[:: max(1, len(rows) // 16)].float()
    # Medians pass over the classes that a large negative number masks.
    distances = (rows - rows.median(-1, keepdim=True).values).abs()
    return bool(1.5 * distances.nan_to_num(0.0, 0.0).median() <= _WIDEST_SPREAD)
