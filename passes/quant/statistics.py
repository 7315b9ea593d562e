"""What calibration keeps of a tensor's values, beyond its range."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .qparams import LEVELS


@dataclass(frozen=True)
class Profile:
    """One tensor's channels: their extremes, mean and mean square."""

    low: Tensor
    high: Tensor
    mean: Tensor
    power: Tensor

    @property
    def magnitude(self) -> Tensor:
        return torch.maximum(-self.low, self.high)

    @property
    def variance(self) -> Tensor:
        return (self.power - self.mean.square()).clamp(min=0)

    @property
    def limits(self) -> tuple[float, float]:
        return min(float(self.low.min()), 0.0), max(float(self.high.max()), 0.0)

    def scaled(self, gain: Tensor) -> "Profile":
        return Profile(self.low * gain, self.high * gain, self.mean * gain, self.power * gain.square())


@dataclass(frozen=True)
class Extent:
    """A tensor's extremes, and the mean square of its values but for zeros, which are never rounded."""

    low: float
    high: float
    power: float

    @classmethod
    def of(cls, tensor: Tensor) -> "Extent | None":
        """None unless the tensor holds finite floats."""
        if not tensor.is_floating_point() or tensor.is_nested or tensor.is_sparse or not tensor.numel():
            return None
        values = tensor.detach().float()
        power = float(values.square().sum()) / max(int(values.count_nonzero()), 1)
        return cls(float(values.min()), float(values.max()), power) if math.isfinite(power) else None

    @property
    def step(self) -> float:
        """That of a range of its own."""
        return (max(self.high, 0.0) - min(self.low, 0.0)) / LEVELS
