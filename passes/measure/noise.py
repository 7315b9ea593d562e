"""How far a result is from what it should be."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Error:
    """Sums of squares, and the largest difference."""

    signal: float
    noise: float
    largest: float = 0.0

    @property
    def sqnr(self) -> float:
        """In decibels."""
        if self.noise == 0:
            return math.inf
        ratio = self.signal / self.noise
        return 10 * math.log10(ratio) if ratio > 0 else -math.inf
