"""Observers that choose a range from the distribution of values.

Bins have a width that is a power of two, and zero is always an edge. When the range grows,
neighbouring bins merge exactly. So the counts do not depend on the order of the samples, and two
histograms add up to the histogram of all their samples.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..passes.errors import ConfigError
from .base import finite_values
from .merging import coarsened
from .minmax import MinMaxObserver


class _Histogram(MinMaxObserver):
    counts: Tensor
    exponent: Tensor

    def __init__(self, bins: int = 8192, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not 4 <= bins <= 2**15 or bins % 2:
            raise ConfigError(f"bins must be even and between 4 and 32768, not {bins}.")
        self.bins = bins
        self.least_exponent = -100
        self.register_buffer("counts", torch.zeros(bins, dtype=torch.int64))
        self.register_buffer("exponent", torch.tensor(self.least_exponent))

    def forward(self, x: Tensor) -> Tensor:
        values = finite_values(x, self.counts.device)
        if values.numel() > 0:
            low, high = torch.aminmax(values)
            self._update(low, high)
            largest = max(-float(low), float(high))
            if largest > 0:
                self._widen(math.frexp(largest / (self.bins // 2))[1])
            positions = (values * 2.0 ** -int(self.exponent)).floor_().add_(self.bins // 2)
            self.counts.add_(torch.bincount(positions.to(torch.int16), minlength=self.bins))
        return x

    @torch.jit.export
    def reset_min_max_vals(self) -> None:
        self.min_val.fill_(math.inf)
        self.max_val.fill_(-math.inf)
        self.counts.zero_()
        self.exponent.fill_(self.least_exponent)

    def _widen(self, exponent: int) -> None:
        if exponent > int(self.exponent):
            self.counts.copy_(coarsened(self.counts, exponent - int(self.exponent)))
            self.exponent.fill_(exponent)

    def _edges(self) -> Tensor:
        """Each bin's lower edge, then the last one's upper edge."""
        positions = (
            torch.arange(self.bins + 1, dtype=torch.float64, device=self.counts.device) - self.bins // 2
        )
        return positions * 2.0 ** int(self.exponent)


class HistogramObserver(_Histogram):
    """Chooses the range with the least squared error, trading clipping against rounding."""

    def _range(self) -> tuple[Tensor, Tensor]:
        if bool(self.min_val >= self.max_val):
            return self.min_val, self.max_val
        edges, counts, half = self._edges(), self.counts.double(), self.bins // 2
        centers = ((edges[:-1] + edges[1:]) / 2).clamp(self.min_val, self.max_val)
        fractions = torch.logspace(0, -6, 192, 2.0, dtype=torch.float64, device=counts.device)
        lows, highs = self.min_val.clamp(max=0.0) * fractions, self.max_val.clamp(min=0.0) * fractions
        if self.symmetric:
            highs = torch.maximum(-lows, highs)
            lows = -highs
        below = _clipping_error(-centers[:half].flip(0), counts[:half].flip(0), -lows)
        above = _clipping_error(centers[half:], counts[half:], highs)
        # Zeros, which fill the bin above the middle after a ReLU, are never rounded.
        rounded = counts.sum() - counts[half]
        steps = (highs[None, :] - lows[:, None]) / (self.quant_max - self.quant_min)
        errors = below[:, None] + above[None, :] + rounded * steps.square() / 12
        if self.symmetric:
            best = int(errors.diagonal().argmin())
            return lows[best].float(), highs[best].float()
        best = int(errors.argmin())
        return lows[best // fractions.numel()].float(), highs[best % fractions.numel()].float()


def _clipping_error(centers: Tensor, counts: Tensor, limits: Tensor) -> Tensor:
    """For each limit, the sum of count * (center - limit)^2 over the ascending centers beyond it."""
    moments = torch.stack([counts, counts * centers, counts * centers.square()])
    tails = torch.cat([moments.flip(1).cumsum(1).flip(1), moments.new_zeros([3, 1])], 1)
    beyond = tails[:, torch.searchsorted(centers.contiguous(), limits, right=True)]
    return beyond[2] - 2 * limits * beyond[1] + limits.square() * beyond[0]


class PercentileObserver(_Histogram):
    """Clips ``100 - percentile`` percent of the values at each end."""

    def __init__(self, percentile: float = 99.99, bins: int = 8192, *args: Any, **kwargs: Any) -> None:
        super().__init__(bins, *args, **kwargs)
        if not 50 < percentile <= 100:
            raise ConfigError(f"percentile must be above 50 and at most 100, not {percentile}.")
        self.percentile = float(percentile)

    def _range(self) -> tuple[Tensor, Tensor]:
        if bool(self.min_val >= self.max_val) or not bool(self.counts.any()):
            return self.min_val, self.max_val
        edges, cumulative = self._edges(), self.counts.cumsum(0)
        clipped = int(int(cumulative[-1]) * (100 - self.percentile) / 100)
        first = int((cumulative <= clipped).sum())
        last = int((cumulative < cumulative[-1] - clipped).sum())
        return self.min_val.clamp(min=edges[first].float()), self.max_val.clamp(max=edges[last + 1].float())
