"""Prompt lookup: proposes the tokens that followed the last few tokens when those came earlier in the text.

The decoder verifies a proposal in one pass, which takes little longer than a step of one token. The turbo
kernels give each position of that pass the bits of a single step, so the tokens are those of plain decoding.
"""

from typing import Final, NamedTuple

import torch
from torch import Tensor, nn

from .logits_processors import Context


class Proposal(NamedTuple):
    """The first ``to_verify`` tokens are tried. With none, the next token still shows if it would pay."""

    tokens: list[int]
    to_verify: int


def no_proposal() -> Proposal:
    tokens: list[int] = []
    return Proposal(tokens, 0)


def with_proposal(tokens: Tensor, proposal: Proposal) -> Tensor:
    """One row of tokens, followed by those that are to be verified."""
    return torch.cat([tokens, torch.tensor([proposal.tokens[: proposal.to_verify]], dtype=torch.long)], 1)


def adjusted_trust(trust: int, proposal: Proposal, next_token: int) -> int:
    """How many more tokens to verify than a match's length suggests. Wrong proposals switch lookup off."""
    if len(proposal.tokens) == 0:
        return trust
    return min(trust + 2, 4) if next_token == proposal.tokens[0] else max(trust - 1, -3)


class PromptLookup(nn.Module):
    """For a batch of one. With ``searches_source``, an encoder's text counts as earlier text."""

    LONGEST_MATCH: Final[int] = 4
    # With the token before them, this is as many as the decoding kernel takes.
    MOST_TOKENS: Final[int] = 7

    def __init__(self, max_positions: int, searches_source: bool) -> None:
        super().__init__()
        self.max_positions, self.searches_source = max_positions, searches_source

    def forward(self, tokens: Tensor, context: Context, trust: int, grown: list[Tensor]) -> Proposal:
        text = torch.cat([context.source[0].long(), tokens[0]]) if self.searches_source else tokens[0]
        length, end = _longest_match(text, self.LONGEST_MATCH)
        if length == 0:
            return no_proposal()
        following: list[int] = text[end : end + self.MOST_TOKENS].clamp(min=0).tolist()
        room = (
            min(context.max_length, self.max_positions) if self.max_positions > 0 else context.max_length
        ) - 1
        count = min(min(len(following), 2 * length - 2 + trust), room - tokens.size(1))
        # A cache that has overflowed into float32 gives a pass other last bits than single steps.
        is_exact = all([x.dtype == torch.float16 for x in grown[1:]])
        return Proposal(following, max(count, 0) if is_exact else 0)

    def without_last(self, grown: list[Tensor], count: int) -> list[Tensor]:
        """The growing part of a cache, less the positions of rejected tokens."""
        if count == 0:
            return grown
        shorter: list[Tensor] = torch.ops.jitquant_turbo.truncate_caches(grown[1:], count)
        return [grown[0][:, :-count]] + shorter


def _longest_match(text: Tensor, most: int) -> tuple[int, int]:
    """How many of the last tokens also came earlier, up to ``most``, and where the latest such match ends."""
    ends: list[int] = (text[:-1] == text[-1]).nonzero().flatten().tolist()
    best, best_end, size = 0, 0, text.size(0)
    if len(ends) > 0:
        tokens: list[int] = text.tolist()
        for end in ends:
            length = 1
            while length < most and length <= end and tokens[end - length] == tokens[size - 1 - length]:
                length += 1
            if length >= best:
                best, best_end = length, end + 1
    return best, best_end
