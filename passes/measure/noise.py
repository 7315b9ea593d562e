"""How far a result is from what it should be."""

import math
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Noise:
    """The sums of squares of the signal and of its error, and the largest error. Measurements add up."""

    signal: float = 0.0
    noise: float = 0.0
    largest: float = 0.0

    @classmethod
    def between(cls, expected: Tensor, actual: Tensor | None) -> "Noise":
        """The noise in ``actual`` wherever ``expected`` is finite. With no ``actual``, all is lost."""
        finite = expected.isfinite()
        wanted = expected[finite].double()
        if not wanted.numel():
            return cls()
        error = wanted if actual is None else wanted - actual[finite].double()
        error = error.abs().nan_to_num(nan=math.inf, posinf=math.inf)
        return cls(float(wanted.square().sum()), float(error.square().sum()), float(error.max()))

    def __add__(self, other: "Noise") -> "Noise":
        return Noise(self.signal + other.signal, self.noise + other.noise, max(self.largest, other.largest))

    @property
    def sqnr(self) -> float:
        """In decibels."""
        if self.noise == 0:
            return math.inf
        ratio = self.signal / self.noise
        return 10 * math.log10(ratio) if ratio > 0 else -math.inf
