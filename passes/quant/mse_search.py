"""Weights in groups whose grids are searched for, as a few levels should not be spent on the extremes."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .formats import WeightFormat
from .weight_limits import LEAST_SCALE
from .weights import IntegerView, Weight

# The search starts from grids that leave out these shares of a group's range, below and above.
_CUTS = ((0.0, 0.0), (0.06, 0.0), (0.0, 0.06), (0.05, 0.05))
_REFITS = 2
# Weights that are searched at a time, so that they stay in the cache.
_CHUNK = 2**16


@dataclass(frozen=True, eq=False)
class SearchedWeight(Weight):
    """A matrix as ``scale * (levels - zero_point)``, with unsigned levels, one to a byte.

    ``scale`` and ``zero_point`` are bfloat16, with a column for each group, of which the last may be short.
    """

    levels: Tensor
    scale: Tensor
    zero_point: Tensor
    format: WeightFormat

    @classmethod
    def of(cls, matrix: Tensor, format: WeightFormat, importance: Tensor | None = None) -> "SearchedWeight":
        """The rounding with the least squared error that is found, each column's times its ``importance``."""
        width = matrix.shape[1]
        size, top = format.group_size or width, 2**format.bits - 1
        importance = torch.ones(width, dtype=torch.float32) if importance is None else importance
        shares = F.pad(importance, (0, -width % size)).view(-1, size)
        shares = shares / shares.sum(1, keepdim=True)
        parts = []
        for rows in matrix.detach().split(max(1, _CHUNK // width)):
            groups = F.pad(rows.float(), (0, -width % size), mode="replicate").view(len(rows), -1, size)
            parts.append(_search(groups, shares, top))
        levels, scale, zero_point = (torch.cat(part).flatten(1) for part in zip(*parts, strict=True))
        return cls(levels[:, :width].contiguous(), scale, zero_point, format)

    @property
    def shape(self) -> torch.Size:
        return self.levels.shape

    def dequantize(self) -> Tensor:
        return self.levels.float().sub_(self._spread(self.zero_point)).mul_(self._spread(self.scale))

    def integer_view(self) -> IntegerView:
        top = 2**self.format.bits - 1
        return IntegerView(self.levels, self._spread(self.scale), top, self._spread(self.zero_point))

    def with_levels(self, levels: Tensor) -> Weight:
        return replace(self, levels=levels.to(torch.uint8))

    def nibbles(self) -> Tensor:
        """Levels of 4 bits, two to a byte with the first in its low half."""
        even = F.pad(self.levels, (0, self.shape[1] % 2))
        return even[:, 0::2] | even[:, 1::2] << 4

    def _spread(self, per_group: Tensor) -> Tensor:
        width = self.shape[1]
        return per_group.float().repeat_interleave(self.format.group_size or width, 1)[:, :width]


def _search(groups: Tensor, shares: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
    """The groups' levels, scales and zero points. Rounding alternates with a least-squares fit."""
    # The grids reach zero, or bfloat16 could not hold the zero point of close values.
    low, high = groups.amin(2, keepdim=True).clamp_(max=0), groups.amax(2, keepdim=True).clamp_(min=0)
    # A fit's sums stay finite in units of the range.
    unit = (high / top - low / top).clamp_(min=LEAST_SCALE)
    values, low = groups / unit, low / unit
    mean = (values * shares).sum(2, keepdim=True)
    centred = (values - mean).mul_(shares)
    best = torch.ones_like(low), -low
    most_explained = torch.zeros_like(low)
    for below, above in _CUTS:
        scale = torch.full_like(low, 1 - below - above)
        zero_point = -(low + below * top) / scale
        for _ in range(_REFITS):
            levels = _levels(values, scale, zero_point, top)
            middle = (levels * shares).sum(2, keepdim=True)
            covariance = (levels.sub_(middle) * centred).sum(2, keepdim=True)
            scale = covariance / levels.square_().mul_(shares).sum(2, keepdim=True)
            zero_point = middle - mean / scale
        # A group of equal values has no such fit, and NaN is never better.
        is_better = (covariance * scale > most_explained) & (zero_point.abs() <= 2 * top) & (scale < 2)
        most_explained = torch.where(is_better, covariance * scale, most_explained)
        best = torch.where(is_better, scale, best[0]), torch.where(is_better, zero_point, best[1])
    scale, zero_point = (best[0] * unit).bfloat16(), best[1].bfloat16()
    return _levels(groups, scale.float(), zero_point.float(), top).to(torch.uint8), scale, zero_point


def _levels(values: Tensor, scale: Tensor, zero_point: Tensor, top: int) -> Tensor:
    return (values * scale.reciprocal()).add_(zero_point).round_().clamp_(0, top)
