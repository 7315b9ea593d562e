"""The size of a tensor's values, for tensors that get no range of their own."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..numerics import LEVELS


class Gauge(nn.Module):
    """Keeps the extremes, and in ``sums`` the count and the sum of squares of what is not zero."""

    min_val: Tensor
    max_val: Tensor
    sums: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("min_val", torch.tensor(math.inf))
        self.register_buffer("max_val", torch.tensor(-math.inf))
        self.register_buffer("sums", torch.zeros(2, dtype=torch.float64))

    def forward(self, x: Tensor) -> None:
        if x.is_floating_point() and not (x.is_nested or x.is_sparse) and x.numel() > 0:
            values = x.detach().float()
            self.min_val.clamp_(max=values.min())
            self.max_val.clamp_(min=values.max())
            self.sums[0].add_(torch.count_nonzero(values))
            self.sums[1].add_(values.square().sum())


@dataclass(frozen=True)
class Extent:
    """A tensor's extremes, and the mean square of its values but for zeros, which are never rounded."""

    low: float
    high: float
    power: float

    @property
    def step(self) -> float:
        """That of a range of its own."""
        return (max(self.high, 0.0) - min(self.low, 0.0)) / LEVELS


def read_gauge(gauge: Gauge | torch.jit.ScriptModule) -> Extent | None:
    count, squares = gauge.sums.tolist()
    extent = Extent(float(gauge.min_val), float(gauge.max_val), squares / max(count, 1))
    return extent if math.isfinite(extent.low + extent.high + extent.power) else None


def extent_of(tensor: Tensor) -> Extent | None:
    gauge = Gauge()
    gauge(tensor)
    return read_gauge(gauge)
