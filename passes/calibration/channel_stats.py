"""Per-channel statistics of activations, which the accuracy passes work from."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ir import Node
from ..ops import channel_axes, geometry
from ..quant.statistics import ChannelStats
from .aggregates import Aggregates, is_representative

# A Gram matrix of this many rows takes 256 MiB.
MAX_GRAM_SIZE = 8192
_GRAM_PATCHES = 512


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


class GramProfiler(nn.Module):
    """Sums the outer products of the rows, or image patches, that a layer's weight multiplies."""

    def __init__(self, layer: Node) -> None:
        super().__init__()
        weight = layer.const("weight")
        self.patches = _GRAM_PATCHES
        self.is_convolution = weight.dim() == 4
        self.window = tuple(weight.shape[2:]) or (1, 1)
        self.dilation, self.padding, self.stride = (
            tuple(geometry.for_each_axis(layer.const(name), 2)) if self.is_convolution else (1, 1)
            for name in ("dilation", "padding", "stride")
        )
        self.width = weight[0].numel()
        self.aggregates = Aggregates(fewest=self.width)

    def forward(self, x: Tensor) -> None:
        if x.numel() > 0 and not x.is_nested:
            rows = x.detach().float()
            if self.is_convolution:
                rows = F.unfold(rows, self.window, self.dilation, self.padding, self.stride).transpose(-1, -2)
            rows = rows.reshape(-1, self.width)
            # An odd step does not keep hitting the same columns of an image.
            rows = rows[:: rows.size(0) // self.patches // 2 * 2 + 1]
            held = self.aggregates.tensors
            sums = held["sums"].to(x.device) if "sums" in held else rows.new_zeros([self.width, self.width])
            held["sums"] = sums.addmm_(rows.t(), rows)
            self.aggregates.count(rows, -1)


def has_gram(layer: Node) -> bool:
    is_dense = channel_axes.is_linear(layer) or (layer.kind == "aten::conv2d" and layer.const("groups") == 1)
    return is_dense and layer.const("weight")[0].numel() <= MAX_GRAM_SIZE


def read_channel_stats(state: Mapping[str, Tensor]) -> ChannelStats | None:
    """The statistics in the state of a ``Profiler``."""
    if not is_representative(state) or not state["sums"].isfinite().all():
        return None
    count, total, squares = state["sums"]
    low, high = state["min_val"].clone(), state["max_val"].clone()
    return ChannelStats(low, high, (total / count).float(), (squares / count).float())
