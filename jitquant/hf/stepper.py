"""Calls the decoder graph ``core``, which ``decoders`` describes, and enforces its position limits."""

from typing import Any

import torch
from torch import Tensor, nn


class Stepper(nn.Module):
    """Each limit is 0 for a model that does not have it.

    The position embedding has ``max_positions`` rows. Past ``short_positions`` the rotary frequencies change,
    so all keys are computed again. For that the cache ends with the tokens so far.
    """

    def __init__(self, core: Any, max_positions: int, short_positions: int) -> None:
        super().__init__()
        self.core, self.max_positions, self.short_positions = core, max_positions, short_positions

    def begin(self, source: Tensor, mask: Tensor) -> list[Tensor]:
        cache: list[Tensor] = self.core.begin(source, mask)
        return cache + cache[:1] if self.short_positions > 0 else cache

    def forward(
        self, tokens: Tensor, mask: Tensor, cache: list[Tensor], first: int
    ) -> tuple[Tensor, list[Tensor]]:
        """The logits from position ``first`` on, and the part of the cache that has grown."""
        if self.max_positions > 0 and _longest(torch.cat([cache[0], mask], 1)) > self.max_positions:
            raise ValueError(
                f"This model has {self.max_positions} positions, and a sequence needs more. Shorten the "
                "prompt, or ask for fewer new tokens."
            )
        history: list[Tensor] = []
        if self.short_positions > 0:
            history, cache = [torch.cat([cache[-1], tokens], 1)], cache[:-1]
            whole = torch.cat([cache[0], mask], 1)
            if _longest(cache[0]) <= self.short_positions < _longest(whole):
                tokens, mask, cache = history[0], whole, self.core.begin(history[0], whole)
        logits, grown = self.core(tokens, mask, cache, torch.tensor(first))
        return logits, grown + history if self.short_positions > 0 else grown

    def mask_after(self, has_ended: Tensor) -> Tensor:
        """The mask of one more token. A sequence that has ended must not run past the last position."""
        return (~has_ended if self.max_positions > 0 else torch.ones_like(has_ended)).long().unsqueeze(1)


def _longest(mask: Tensor) -> int:
    return int(mask.sum(1).max())
