"""Records the min, max and power of tensors that have no observer of their own."""

import math

import torch
from torch import Tensor, nn

from ..quant.statistics import TensorStats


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
            values = x.detach().to(self.sums.device, torch.float32)
            self.min_val.clamp_(max=values.min())
            self.max_val.clamp_(min=values.max())
            self.sums[0].add_(torch.count_nonzero(values))
            self.sums[1].add_(values.square().sum())


def read_tensor_stats(recorder: torch.jit.ScriptModule) -> TensorStats | None:
    count, squares = recorder.sums.tolist()
    stats = TensorStats(float(recorder.min_val), float(recorder.max_val), squares / max(count, 1))
    return stats if math.isfinite(stats.low + stats.high + stats.power) else None
