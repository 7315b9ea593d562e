"""A few of the patches that a convolution is given, as the rows that its flattened weight multiplies."""

import math

import torch
from torch import Tensor, nn

from ..ir import Node
from ..ops import geometry
from .row_sampler import RowSampler

# The sample of a layer with this many values in a patch takes 8 MiB.
WIDEST_PATCH = 2**14
_PATCHES_PER_CALL = 32


def patch_width(conv: Node) -> int:
    return int(conv.const("weight")[0].numel() * conv.const("groups"))


class PatchSampler(nn.Module):
    """Offers some patches of each call to a ``RowSampler``. Their places depend on that call alone."""

    def __init__(self, conv: Node) -> None:
        super().__init__()
        self.windows = [(w.span, w.stride, w.padding, w.dilation) for w in geometry.windows(conv)]
        self.count, self.golden_ratio = _PATCHES_PER_CALL, (1 + math.sqrt(5)) / 2
        self.sampler = RowSampler(patch_width(conv))

    def forward(self, x: Tensor) -> None:
        if x.is_floating_point() and not x.is_nested and x.numel() > 0 and x.dim() > len(self.windows):
            images = x.detach() if x.dim() > len(self.windows) + 1 else x.detach().unsqueeze(0)
            start = (images[0, 0].amax().double() * 1e3).nan_to_num(0.0, 0.0, 0.0).remainder(1.0).cpu()
            # Each fraction picks an image by its first digits, and a place on each axis by its next.
            fractions = (start + torch.arange(self.count).double() * self.golden_ratio).remainder(1.0)
            fractions = fractions * images.size(0)
            chosen = fractions.long().clamp(max=images.size(0) - 1).unsqueeze(1)
            places = torch.zeros([self.count, 1], dtype=torch.long)
            inside = torch.ones([self.count, 1], dtype=torch.bool)
            for axis, (span, stride, padding, dilation) in enumerate(self.windows):
                size = images.size(2 + axis)
                fractions = fractions.remainder(1.0) * ((size + 2 * padding - span) // stride + 1)
                taps = fractions.long().view(-1, 1, 1) * stride + torch.arange(0, span, dilation) - padding
                nearest = taps.clamp(0, size - 1)
                places = (places.unsqueeze(2) * size + nearest).flatten(1)
                inside = (inside.unsqueeze(2) & (taps == nearest)).flatten(1)
            patches = images.flatten(2).transpose(1, 2)[chosen, places] * inside.unsqueeze(2).to(x.device)
            self.sampler(patches.transpose(1, 2).flatten(1))
