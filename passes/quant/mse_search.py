"""Group-wise weights whose qparams minimize the squared error. At few bits, that beats min and max."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .formats import WeightFormat
from .weight_limits import LEAST_SCALE
from .weights import IntegerView, IntegerWeight, expand_groups

# The search starts from qparams that clip these fractions of a group's range, below and above.
_CLIPS = ((0.0, 0.0), (0.06, 0.0), (0.0, 0.06), (0.05, 0.05))
_REFITS = 2
# Weights that are searched at a time, so that they stay in the cache.
_CHUNK = 2**16


@dataclass(frozen=True, eq=False)
class SearchedWeight(IntegerWeight):
    """A matrix of unsigned integers.

    ``scale`` and ``zero_point`` are bfloat16, with a column for each group, of which the last may be short.
    """

    format: WeightFormat

    @classmethod
    def of(cls, matrix: Tensor, format: WeightFormat, importance: Tensor | None = None) -> "SearchedWeight":
        """Search for the least squared error, in which each column counts by its ``importance``."""
        width = matrix.shape[1]
        size, quant_max = format.group_size or width, 2**format.bits - 1
        importance = torch.ones(width, dtype=torch.float32) if importance is None else importance
        importance = F.pad(importance, (0, -width % size)).view(-1, size)
        importance = importance / importance.sum(1, keepdim=True)
        parts = []
        for rows in matrix.detach().split(max(1, _CHUNK // width)):
            groups = F.pad(rows.float(), (0, -width % size), mode="replicate").view(len(rows), -1, size)
            parts.append(_search(groups, importance, quant_max))
        qvalues, scale, zero_point = (torch.cat(part).flatten(1) for part in zip(*parts, strict=True))
        return cls(qvalues[:, :width].contiguous(), scale, zero_point, format)

    def integer_view(self) -> IntegerView:
        quant_max = 2**self.format.bits - 1
        return IntegerView(
            self.levels, self._per_element(self.scale), quant_max, self._per_element(self.zero_point)
        )

    def nibbles(self) -> Tensor:
        """The 4-bit values, two to a byte with the first in its low half."""
        even = F.pad(self.levels, (0, self.shape[1] % 2))
        return even[:, 0::2] | even[:, 1::2] << 4

    def _per_element(self, per_group: Tensor) -> Tensor:
        return expand_groups(per_group, self.format, self.shape)


def _search(groups: Tensor, importance: Tensor, quant_max: int) -> tuple[Tensor, Tensor, Tensor]:
    """The groups' integers, scales and zero points. Rounding alternates with a least-squares fit."""
    # The ranges include zero, or bfloat16 could not hold the zero point of close values.
    low, high = groups.amin(2, keepdim=True).clamp_(max=0), groups.amax(2, keepdim=True).clamp_(min=0)
    # A fit's sums stay finite in units of the range.
    unit = (high / quant_max - low / quant_max).clamp_(min=LEAST_SCALE)
    values, low = groups / unit, low / unit
    mean = (values * importance).sum(2, keepdim=True)
    centred = (values - mean).mul_(importance)
    best = torch.ones_like(low), -low
    most_explained = torch.zeros_like(low)
    for below, above in _CLIPS:
        scale = torch.full_like(low, 1 - below - above)
        zero_point = -(low + below * quant_max) / scale
        for _ in range(_REFITS):
            qvalues = _quantize(values, scale, zero_point, quant_max)
            middle = (qvalues * importance).sum(2, keepdim=True)
            covariance = (qvalues.sub_(middle) * centred).sum(2, keepdim=True)
            scale = covariance / qvalues.square_().mul_(importance).sum(2, keepdim=True)
            zero_point = middle - mean / scale
        # A group of equal values has no such fit, and NaN is never better.
        is_better = (covariance * scale > most_explained) & (zero_point.abs() <= 2 * quant_max) & (scale < 2)
        most_explained = torch.where(is_better, covariance * scale, most_explained)
        best = torch.where(is_better, scale, best[0]), torch.where(is_better, zero_point, best[1])
    scale, zero_point = (best[0] * unit).bfloat16(), best[1].bfloat16()
    return _quantize(groups, scale.float(), zero_point.float(), quant_max).to(torch.uint8), scale, zero_point


def _quantize(values: Tensor, scale: Tensor, zero_point: Tensor, quant_max: int) -> Tensor:
    return (values * scale.reciprocal()).add_(zero_point).round_().clamp_(0, quant_max)
