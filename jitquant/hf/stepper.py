"""Calls the decoder graph ``core``, which ``decoders`` describes, and enforces its position limits."""

from typing import Any, Final, NamedTuple

import torch
from torch import Tensor, nn


class Promise(NamedTuple):
    """What a caller promises, so that the core can do less. It passes each cache only once.

    Unless ``best`` is 0, it needs only that many of the highest logits, not counting ``excluded`` tokens.
    Lower logits may then be inexact.
    """

    best: int
    excluded: Tensor | None


class Stepper(nn.Module):
    """Each limit is 0 for a model that does not have it.

    The position embedding has ``max_positions`` rows. Past ``short_positions`` the rotary frequencies change,
    so all keys are computed again. For that the cache ends with the tokens so far. The core reads at most
    ``chunk`` tokens at once, so that its masks grow only in proportion to the length. That is 0 if keys
    depend on the length. If it ``reads_float16``, the keys and values of an encoder's states are kept so.
    """

    # TorchScript compiles only the branch that such a constant takes.
    has_shortlist: Final[bool]
    has_in_place: Final[bool]
    has_cache_kernels: Final[bool]

    def __init__(
        self, core: Any, max_positions: int, short_positions: int, chunk: int, reads_float16: bool
    ) -> None:
        super().__init__()
        self.core, self.max_positions, self.short_positions = core, max_positions, short_positions
        self.chunk, self.reads_float16 = chunk, reads_float16
        arguments = [argument.name for argument in core.forward.schema.arguments]
        self.has_shortlist, self.has_in_place = "best" in arguments, "in_place" in arguments
        self.has_cache_kernels = reads_float16 and short_positions == 0

    def begin(self, source: Tensor, mask: Tensor) -> list[Tensor]:
        cache: list[Tensor] = self.core.begin(source, mask)
        if self.reads_float16:
            cache = [_narrowed(x) for x in cache]
        return cache + cache[:1] if self.short_positions > 0 else cache

    def forward(
        self, tokens: Tensor, mask: Tensor, cache: list[Tensor], first: int, promise: Promise | None = None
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
        logits, grown = self._in_chunks(tokens, mask, cache, first, promise)
        for x in cache:
            # Torch has no derivative for heaviside, so a backward pass raises where it would be partial.
            if x.requires_grad:
                logits = logits + torch.heaviside(x.flatten()[:0].float(), torch.zeros([0])).sum()
        return logits, grown + history if self.short_positions > 0 else grown

    def _in_chunks(
        self, tokens: Tensor, mask: Tensor, cache: list[Tensor], first: int, promise: Promise | None
    ) -> tuple[Tensor, list[Tensor]]:
        length = tokens.size(1)
        chunk, first = self.chunk if self.chunk > 0 else length, first + length if first < 0 else first
        parts: list[Tensor] = []
        grown: list[Tensor] = []
        for start in range(0, length, chunk):
            count = min(chunk, length - start)
            # The core gives the logits of at least one position.
            skipped = torch.full([], min(max(first - start, 0), count - 1), dtype=torch.long)
            whole = grown + cache[len(grown) :]
            logits, grown = self._call(
                tokens.narrow(1, start, count), mask.narrow(1, start, count), whole, skipped, promise
            )
            if first < start + count:
                parts.append(logits)
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1), grown

    def _call(
        self, tokens: Tensor, mask: Tensor, cache: list[Tensor], first: Tensor, promise: Promise | None
    ) -> tuple[Tensor, list[Tensor]]:
        if self.has_shortlist:
            best, excluded = Promise(0, None) if promise is None else promise
            logits, grown = self.core(tokens, mask, cache, first, best, excluded)
        elif self.has_in_place:
            logits, grown = self.core(tokens, mask, cache, first, promise is not None)
        else:
            logits, grown = self.core(tokens, mask, cache, first)
        return logits, grown

    def needed(self, goes_on: Tensor) -> Tensor:
        """The sequences that the core must still read. Where the longest sets all keys, none ends alone."""
        return (goes_on if self.chunk > 0 else goes_on | goes_on.any()).nonzero().flatten()

    def select(self, grown: list[Tensor], rows: Tensor) -> list[Tensor]:
        """These sequences of the part of a cache that grows."""
        if self.has_cache_kernels:
            selected: list[Tensor] = torch.ops.jitquant_turbo.select_caches(grown[1:], rows)
            return [grown[0].index_select(0, rows)] + selected
        else:
            return [x.index_select(0, rows) for x in grown]

    def reorder(self, grown: list[Tensor], rows: Tensor, count: int) -> list[Tensor]:
        """As ``select``, but in place, for beams that differ only in their last ``count`` tokens."""
        if self.has_cache_kernels:
            reordered: list[Tensor] = torch.ops.jitquant_turbo.reorder_caches(grown[1:], rows, count)
            return [grown[0]] + reordered
        else:
            return [_reordered(x, rows, count) for x in grown]


def _reordered(x: Tensor, rows: Tensor, count: int) -> Tensor:
    if x.dim() != 4:
        return x.index_select(0, rows)
    last = x[:, :, max(x.size(2) - count, 0) :]
    last.copy_(last.index_select(0, rows))
    return x


def _narrowed(x: Tensor) -> Tensor:
    """Keys or values in float16, if they fit. Anything else is left as it is."""
    if x.dim() != 4 or x.numel() == 0:
        return x
    narrow = x.to(torch.float16).contiguous()
    return narrow if bool(narrow.amax().isfinite() & narrow.amin().isfinite()) else x


def _longest(mask: Tensor) -> int:
    return int(mask.sum(1).max())
