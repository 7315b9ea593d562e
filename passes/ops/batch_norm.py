"""A batch norm with constant statistics is a gain and a bias for each channel."""

import torch
from torch import Tensor

from ..ir import Node

STATISTICS = ("weight", "bias", "running_mean", "running_var", "eps")


@torch.no_grad()
def gain_and_bias(
    norm: Node, dtype: torch.dtype | None = None, added: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The gain and bias, in ``dtype`` if that is given. ``added`` is a bias that precedes the norm."""
    gamma, beta, mean, variance, eps = map(norm.const, STATISTICS)
    gain = torch.rsqrt(variance.to(dtype) + eps) * (1 if gamma is None else gamma)
    return gain, ((0 if added is None else added) - mean) * gain + (0 if beta is None else beta)
