"""Per-channel statistics of activations, which the accuracy passes work from."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ir import Node
from ..ops import channel_axes, geometry
from ..quant.statistics import Profile

# A Gram matrix of this many rows takes 256 MiB.
MAX_GRAM_SIZE = 8192
_GRAM_PATCHES = 512


class Profiler(nn.Module):
    """Keeps each channel's extremes, and in ``sums`` its count, sum and sum of squares."""

    min_val: Tensor
    max_val: Tensor
    sums: Tensor

    def __init__(self, axis: int) -> None:
        super().__init__()
        self.axis = axis
        self.register_buffer("min_val", torch.empty(0))
        self.register_buffer("max_val", torch.empty(0))
        self.register_buffer("sums", torch.empty(0, dtype=torch.float64))

    def forward(self, x: Tensor) -> None:
        if x.is_floating_point() and not x.is_nested and x.numel() > 0 and x.dim() >= -self.axis:
            channels = x.size(self.axis)
            values = x.detach().to(self.sums.device, torch.float32).unsqueeze(0)
            axes = list(range(values.dim()))
            axes.pop(self.axis)
            if self.sums.numel() == 0:
                # The buffers of a loaded module cannot be resized.
                self.min_val = self.min_val.new_full([channels], math.inf)
                self.max_val = self.max_val.new_full([channels], -math.inf)
                self.sums = self.sums.new_zeros([3, channels])
            if channels == self.min_val.numel():
                self.min_val.clamp_(max=values.amin(axes))
                self.max_val.clamp_(min=values.amax(axes))
                self.sums[0].add_(x.numel() // channels)
                self.sums[1].add_(values.sum(axes))
                self.sums[2].add_(values.square().sum(axes))


class GramProfiler(nn.Module):
    """Sums the outer products of the rows, or image patches, that a layer's weight multiplies."""

    sums: Tensor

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
        self.register_buffer("sums", torch.zeros(weight[0].numel(), weight[0].numel()))

    def forward(self, x: Tensor) -> None:
        if x.numel() > 0 and not x.is_nested:
            rows = x.detach().to(self.sums.device, torch.float32)
            if self.is_convolution:
                rows = F.unfold(rows, self.window, self.dilation, self.padding, self.stride).transpose(-1, -2)
            rows = rows.reshape(-1, self.sums.size(0))
            # An odd step does not keep hitting the same columns of an image.
            rows = rows[:: rows.size(0) // self.patches // 2 * 2 + 1]
            self.sums.addmm_(rows.t(), rows)


def has_gram(layer: Node) -> bool:
    is_dense = channel_axes.is_linear(layer) or (layer.kind == "aten::conv2d" and layer.const("groups") == 1)
    return is_dense and layer.const("weight")[0].numel() <= MAX_GRAM_SIZE


def read_profiler(profiler: torch.jit.ScriptModule) -> Profile | None:
    if not profiler.sums.numel() or not profiler.sums.isfinite().all():
        return None
    count, total, squares = profiler.sums
    return Profile(
        profiler.min_val.clone(), profiler.max_val.clone(), (total / count).float(), (squares / count).float()
    )
