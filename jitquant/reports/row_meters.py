"""The figures that judge an output row by row: the direction of embeddings, and the odds of logits.

A meter is given None for an output that is missing or has changed its shape, and scores it as wholly wrong.
"""

import math

import torch

from ..runtime.divergence import Divergence
from .meanings import rows_of


class CosineMeter:
    def __init__(self) -> None:
        self._total, self._rows = 0.0, 0
        self.worst: float | None = None

    def add(self, expected: torch.Tensor, actual: torch.Tensor | None) -> None:
        wanted = rows_of(expected).double()
        given = torch.zeros_like(wanted) if actual is None else rows_of(actual).double()
        lengths = wanted.norm(dim=1)
        cosines = (wanted * given).sum(1) / (lengths * given.norm(dim=1))
        # A row of zeros, as padding may be, has no direction to keep. One that has lost its own scores 0.
        cosines = cosines[lengths.isfinite() & (lengths > 0)].nan_to_num(0.0, 0.0, 0.0).clamp(-1, 1)
        if len(cosines):
            self._total += float(cosines.sum())
            self._rows += len(cosines)
            self.worst = min(float(cosines.min()), 1.0 if self.worst is None else self.worst)

    @property
    def mean(self) -> float | None:
        return self._total / self._rows if self._rows else None


class LogitMeter:
    def __init__(self) -> None:
        self._total, self._agreed, self._rows = 0.0, 0, 0

    def add(self, expected: torch.Tensor, actual: torch.Tensor | None) -> None:
        rows = expected.numel() // expected.shape[-1]
        self._rows += rows
        if actual is None:
            self._total = math.inf
            return
        self._total += rows * Divergence.between([(expected, actual)]).kl
        self._agreed += int((expected.argmax(-1) == actual.argmax(-1)).sum())

    @property
    def kl(self) -> float | None:
        return self._total / self._rows if self._rows else None

    @property
    def top_agreement(self) -> float | None:
        return self._agreed / self._rows if self._rows else None
