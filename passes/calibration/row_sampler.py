"""A few of the rows that a layer is given, on which passes can measure its error."""

import math

import torch
from torch import Tensor, nn

ROWS = 128


class RowSampler(nn.Module):
    """Keeps the rows with the least hashes, so that neither the order of calls nor sharding matters.

    Each row of ``hashed_rows`` starts with its hash, which is infinite while the place is free.
    """

    hashed_rows: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.register_buffer("hashed_rows", torch.full([ROWS, 1 + width], math.inf, dtype=torch.float32))

    def forward(self, x: Tensor) -> None:
        if x.is_floating_point() and not x.is_nested and x.numel() > 0 and x.size(-1) == self.width:
            rows = x.detach().to(self.hashed_rows.device, torch.float32).reshape(-1, self.width)
            mix = torch.arange(1, self.width + 1, dtype=torch.float32, device=rows.device).sin()
            sums = (rows * mix).sum(1, keepdim=True, dtype=torch.float64)
            # A sum's later digits. A row of zeros, or with inf or NaN, gets NaN and is not kept.
            hashes = (sums.abs().log2() * 101.0).remainder(1.0).float()
            is_new = hashes[:, 0] < self.hashed_rows[-1, 0]
            if bool(is_new.any()):
                new = torch.cat([hashes[is_new], rows[is_new]], 1)
                self.hashed_rows.copy_(least_hashed(self.hashed_rows, new))


def least_hashed(kept: Tensor, new: Tensor) -> Tensor:
    """As many rows as are ``kept``: those of both with the least hashes, each hash once and in order."""
    both = torch.cat([kept, new])
    both = both[both[:, 0].argsort()]
    is_repeat = torch.cat([both.new_zeros([1], dtype=torch.bool), both[1:, 0] == both[:-1, 0]])
    both.masked_fill_(is_repeat.unsqueeze(1), math.inf)
    return both[both[:, 0].argsort()[: kept.size(0)]]


def read_rows(sampler: torch.jit.ScriptModule) -> Tensor:
    hashed: Tensor = sampler.hashed_rows
    return hashed[hashed[:, 0].isfinite(), 1:]
