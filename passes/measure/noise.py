"""How far a result is from what it should be."""

import math
from dataclasses import dataclass

from torch import Tensor

# Large tensors are compared in parts of this many elements, which stay in the cache.
CHUNK = 2**16


@dataclass(frozen=True)
class Noise:
    """The sums of squares of the signal and of its error, and the largest error. Measurements add up."""

    signal: float = 0.0
    noise: float = 0.0
    largest: float = 0.0

    @classmethod
    def between(cls, expected: Tensor, actual: Tensor | None) -> "Noise":
        """The noise in ``actual`` wherever ``expected`` is finite. With no ``actual``, all is lost."""
        wanted = expected.detach().flatten().split(CHUNK)
        given = [None] * len(wanted) if actual is None else actual.detach().flatten().split(CHUNK)
        return sum(map(cls._of_chunk, wanted, given), cls())

    @classmethod
    def _of_chunk(cls, expected: Tensor, actual: Tensor | None) -> "Noise":
        wanted = expected.double()
        error = wanted.abs() if actual is None else (wanted - actual.double()).abs_()
        # Picking elements takes many times as long as the rest.
        if not math.isfinite(wanted.dot(wanted)):
            wanted, error = wanted[wanted.isfinite()], error[wanted.isfinite()]
        if not wanted.numel():
            return cls()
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
