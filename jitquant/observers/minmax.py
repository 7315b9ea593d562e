"""Observers of the least and greatest value, over all calls or as a moving average."""

import math
from typing import Any

import torch
from torch import Tensor

from ..passes.errors import ConfigError
from ..passes.quant.qparams import SMALLEST_SCALE
from .base import PER_CHANNEL, RangeObserver, finite_values


class MinMaxObserver(RangeObserver):
    """One range for the whole tensor, covering every finite value seen."""

    def forward(self, x: Tensor) -> Tensor:
        values = finite_values(x, self.min_val.device)
        if values.numel() > 0:
            low, high = torch.aminmax(values)
            self._update(low, high)
        return x


class PerChannelMinMaxObserver(RangeObserver):
    """One range for each index of ``ch_axis``."""

    _QSCHEMES = PER_CHANNEL

    def __init__(
        self,
        ch_axis: int = 0,
        dtype: torch.dtype = torch.quint8,
        qscheme: torch.qscheme = torch.per_channel_affine,
        reduce_range: bool = False,
        quant_min: int | None = None,
        quant_max: int | None = None,
        eps: float = SMALLEST_SCALE,
    ) -> None:
        super().__init__(dtype, qscheme, reduce_range, quant_min, quant_max, eps)
        self.ch_axis = ch_axis

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() > 0:
            values = x.detach().to(self.min_val.device, torch.float32)
            rows = values.movedim(self.ch_axis, 0).reshape(x.size(self.ch_axis), -1)
            low, high = rows.amin(1), rows.amax(1)
            if not bool((low + high).isfinite().all()):
                low = rows.nan_to_num(math.inf, math.inf, math.inf).amin(1)
                high = rows.nan_to_num(-math.inf, -math.inf, -math.inf).amax(1)
            if self.min_val.dim() == 0:
                # A loaded tensor cannot grow in place.
                self.min_val = torch.full_like(low, math.inf)
                self.max_val = torch.full_like(high, -math.inf)
            if low.numel() != self.min_val.numel():
                raise ValueError("the observed tensor's number of channels changed")
            self._update(low, high)
        return x


class _MovingAverage(RangeObserver):
    def __init__(self, averaging_constant: float = 0.01, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not 0 < averaging_constant <= 1:
            raise ConfigError(f"averaging_constant must be above 0 and at most 1, not {averaging_constant}.")
        self.averaging_constant = float(averaging_constant)

    def _update(self, low: Tensor, high: Tensor) -> None:
        _move(self.min_val, low, self.averaging_constant)
        _move(self.max_val, high, self.averaging_constant)


class MovingAverageMinMaxObserver(_MovingAverage, MinMaxObserver):
    """Moves its range toward each call's by the fraction ``averaging_constant``."""


class MovingAveragePerChannelMinMaxObserver(_MovingAverage, PerChannelMinMaxObserver):
    """Moves each channel's range toward each call's by the fraction ``averaging_constant``."""


def _move(average: Tensor, new: Tensor, fraction: float) -> None:
    moved = torch.where(average.isfinite(), average + fraction * (new - average), new)
    average.copy_(torch.where(new.isfinite(), moved, average))
