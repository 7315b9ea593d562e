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
        expected, actual = expected.detach(), None if actual is None else actual.detach()
        finite = expected.isfinite()
        # Picking elements takes many times as long as the rest.
        if not finite.all():
            expected, actual = expected[finite], None if actual is None else actual[finite]
        wanted = expected.double().flatten()
        if not wanted.numel():
            return cls()
        error = wanted.abs() if actual is None else (wanted - actual.flatten().double()).abs_()
        error.nan_to_num_(nan=math.inf, posinf=math.inf)
        return cls(float(wanted.dot(wanted)), float(error.dot(error)), float(error.max()))

    def __add__(self, other: "Noise") -> "Noise":
        return Noise(self.signal + other.signal, self.noise + other.noise, max(self.largest, other.largest))

    @property
    def sqnr(self) -> float:
        """In decibels."""
        if self.noise == 0:
            return math.inf
        ratio = self.signal / self.noise
        return 10 * math.log10(ratio) if ratio > 0 else -math.inf
