"""Per-channel statistics of activations, which the accuracy passes work from."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..quant.statistics import ChannelStats
from .aggregates import Aggregates, is_representative


class Profiler(nn.Module):
    """Keeps each channel's extremes, and in ``sums`` its count, sum and sum of squares.

    On the last axis, ``shares`` sums each channel's part in the power of its row, and ``log_power``
    the logarithms of those powers. Rows of zeros add to neither.
    """

    def __init__(self, axis: int) -> None:
        super().__init__()
        self.axis = axis
        self.aggregates = Aggregates()

    def forward(self, x: Tensor) -> None:
        if x.is_floating_point() and not x.is_nested and x.numel() > 0 and x.dim() >= -self.axis:
            held, channels = self.aggregates.tensors, x.size(self.axis)
            if "min_val" not in held or channels == held["min_val"].numel():
                values = x.detach().float().unsqueeze(0)
                axes = list(range(values.dim()))
                axes.pop(self.axis)
                low, high, squares = values.amin(axes), values.amax(axes), values.square()
                held["min_val"] = held.get("min_val", low).to(x.device).clamp(max=low)
                held["max_val"] = held.get("max_val", high).to(x.device).clamp(min=high)
                count = torch.full_like(low, x.numel() // channels, dtype=torch.float64)
                sums = [count, values.sum(axes).double(), squares.sum(axes).double()]
                self.aggregates.add("sums", torch.stack(sums))
                if self.axis == -1:
                    power = squares.sum(-1, keepdim=True)
                    power.masked_fill_(power == 0, 1.0)
                    self.aggregates.add("shares", squares.div_(power).sum(axes).double())
                    self.aggregates.add("log_power", power.double().log().sum())
                self.aggregates.count(values, self.axis)


def read_channel_stats(state: Mapping[str, Tensor]) -> ChannelStats | None:
    """The statistics in the state of a ``Profiler``."""
    if not is_representative(state) or not state["sums"].isfinite().all():
        return None
    count, total, squares = state["sums"]
    low, high = state["min_val"].clone(), state["max_val"].clone()
    return ChannelStats(low, high, (total / count).float(), (squares / count).float())
