"""Changes to the scores of the next token, each made by a setting of a generation config.

A generator holds only those that its model asks for. Each takes the scores, the tokens so far, which are
negative where a prompt is padded, and the call's ``Context``.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Context(NamedTuple):
    """What is fixed in one call of ``generate``. The lengths include padding, as in transformers."""

    source: Tensor
    end_tokens: Tensor
    prompt_length: int
    max_length: int
    repetition_penalty: float


def for_rows(context: Context, rows: Tensor) -> Context:
    source, end_tokens, prompt_length, max_length, repetition_penalty = context
    return Context(source[rows], end_tokens, prompt_length, max_length, repetition_penalty)


class Processor(nn.Module):
    def lowered(self, text: Tensor, context: Context) -> Tensor | None:
        """Tokens among which are all whose scores may fall, or None if a score may rise.

        ``text`` holds every token that comes before those that are scored.
        """
        return None


class Chain(nn.Module):
    def __init__(self, processors: Sequence[nn.Module]) -> None:
        super().__init__()
        self.processors = nn.ModuleList(processors)

    def forward(self, scores: Tensor, tokens: Tensor, context: Context) -> Tensor:
        for processor in self.processors:
            scores = processor(scores, tokens, context)
        return scores

    def lowered(self, text: Tensor, context: Context) -> Tensor | None:
        """What all processors give for ``Processor.lowered``, as one vector."""
        parts, may_rise = [text[:0]], False
        for processor in self.processors:
            own = processor.lowered(text, context)  # type: ignore[operator]
            if own is None:
                may_rise = True
            else:
                parts.append(own)
        return None if may_rise else torch.cat(parts)


class SequenceBias(Processor):
    """Adds a bias to the last token of each sequence whose other tokens have just come."""

    def __init__(self, biases: Mapping[tuple[int, ...], float]) -> None:
        super().__init__()
        width = max(map(len, biases), default=1)
        # Any token matches the -1 before a short sequence.
        rows = [[-1] * (width - len(sequence)) + list(sequence) for sequence in biases]
        self.sequences = torch.tensor(rows, dtype=torch.long).view(-1, width)
        self.biases = torch.tensor(list(biases.values()), dtype=torch.float32)
        self.may_raise = any(bias > 0 for bias in biases.values())

    def forward(self, scores: Tensor, tokens: Tensor, context: Context) -> Tensor:
        prefixes = self.sequences[:, :-1]
        differs = ((_last(tokens, prefixes.size(1)) != prefixes) & (prefixes >= 0)).any(2)
        return scores.index_add(1, self.sequences[:, -1], self.biases.masked_fill(differs, 0.0))

    def lowered(self, text: Tensor, context: Context) -> Tensor | None:
        return None if self.may_raise else self.sequences[:, -1]


class RepetitionPenalty(Processor):
    """Makes the tokens so far less likely, by the call's penalty."""

    def forward(self, scores: Tensor, tokens: Tensor, context: Context) -> Tensor:
        if context.repetition_penalty == 1:
            return scores
        return _penalized(scores, torch.where(tokens < 0, tokens[:, -1:], tokens), context.repetition_penalty)

    def lowered(self, text: Tensor, context: Context) -> Tensor | None:
        if context.repetition_penalty == 1:
            return text[:0]
        return text if context.repetition_penalty > 1 else None


class SourcePenalty(Processor):
    """Makes the tokens of the source less likely."""

    def __init__(self, penalty: float) -> None:
        super().__init__()
        self.penalty = float(penalty)

    def forward(self, scores: Tensor, tokens: Tensor, context: Context) -> Tensor:
        return _penalized(scores, context.source, self.penalty)


def _penalized(scores: Tensor, tokens: Tensor, penalty: float) -> Tensor:
    seen = tokens.clamp(min=0)
    used = scores.gather(1, seen)
    return scores.scatter(1, seen, torch.where(used < 0, used * penalty, used / penalty))


class NoRepeatNGram(Processor):
    """Bans each token that would complete an n-gram of the tokens so far, or else of the source."""

    def __init__(self, size: int, of_source: bool = False) -> None:
        super().__init__()
        self.size, self.of_source = size, of_source

    def forward(self, scores: Tensor, tokens: Tensor, context: Context) -> Tensor:
        seen = context.source if self.of_source else tokens
        ngrams = torch.constant_pad_nd(seen, [self.size, 0], -1).unfold(1, self.size, 1)
        is_repeat = (ngrams[:, :, :-1] == _last(tokens, self.size - 1)).all(2) & (ngrams[:, :, 0] >= 0)
        bans = torch.zeros_like(is_repeat, dtype=scores.dtype).masked_fill(is_repeat, -math.inf)
        return scores.scatter_add(1, ngrams[:, :, -1].clamp(min=0), bans)

    def lowered(self, text: Tensor, context: Context) -> Tensor | None:
        # A view would alias the caller's tensor, and keep the other processors' tokens from being constants.
        return context.source.flatten().clone() if self.of_source else text


class MinLength(Processor):
    def __init__(self, length: int, counts_prompt: bool) -> None:
        super().__init__()
        self.length, self.counts_prompt = length, counts_prompt

    def forward(self, scores: Tensor, tokens: Tensor, context: Context) -> Tensor:
        length = tokens.size(1) if self.counts_prompt else tokens.size(1) - context.prompt_length
        return _without(scores, context.end_tokens) if length < self.length else scores

    def lowered(self, text: Tensor, context: Context) -> Tensor | None:
        return context.end_tokens


class ForcedToken(Processor):
    """Allows only these tokens at the last position, or else after a single token."""

    def __init__(self, tokens: Sequence[int], is_last: bool) -> None:
        super().__init__()
        self.tokens, self.is_last = torch.tensor(tokens, dtype=torch.long), is_last

    def forward(self, scores: Tensor, tokens: Tensor, context: Context) -> Tensor:
        if tokens.size(1) == (context.max_length - 1 if self.is_last else 1):
            return torch.full_like(scores, -math.inf).index_fill(1, self.tokens, 0.0)
        return scores

    def lowered(self, text: Tensor, context: Context) -> Tensor | None:
        # A forced token does not depend on the scores.
        return text[:0]


class FiniteScores(Processor):
    def forward(self, scores: Tensor, tokens: Tensor, context: Context) -> Tensor:
        return scores.nan_to_num()


class ExponentialDecay(Processor):
    """Raises the scores of the end tokens more and more, once there are ``start`` new tokens."""

    def __init__(self, start: int, factor: float) -> None:
        super().__init__()
        self.start, self.factor = int(start), float(factor)

    def forward(self, scores: Tensor, tokens: Tensor, context: Context) -> Tensor:
        excess = max(tokens.size(1) - context.prompt_length - self.start, 0)
        ending = scores.index_select(1, context.end_tokens)
        gain = ending.nan_to_num(0.0, 0.0, 0.0).abs() * (self.factor**excess - 1)
        return scores.index_copy(1, context.end_tokens, torch.where(ending.isfinite(), ending + gain, ending))


class SuppressTokens(Processor):
    def __init__(self, tokens: Sequence[int]) -> None:
        super().__init__()
        self.tokens = torch.tensor(tokens, dtype=torch.long)

    def forward(self, scores: Tensor, tokens: Tensor, context: Context) -> Tensor:
        return _without(scores, self.tokens)

    def lowered(self, text: Tensor, context: Context) -> Tensor | None:
        return self.tokens


class SuppressFirstTokens(Processor):
    """Bans these as the first new token that is not forced."""

    def __init__(self, tokens: Sequence[int], has_forced_token: bool) -> None:
        super().__init__()
        self.tokens = torch.tensor(tokens, dtype=torch.long)
        self.earliest = 2 if has_forced_token else 1

    def forward(self, scores: Tensor, tokens: Tensor, context: Context) -> Tensor:
        is_first = tokens.size(1) == max(context.prompt_length, self.earliest)
        return _without(scores, self.tokens) if is_first else scores

    def lowered(self, text: Tensor, context: Context) -> Tensor | None:
        return self.tokens


def _without(scores: Tensor, tokens: Tensor) -> Tensor:
    return scores.index_fill(1, tokens, -math.inf)


def _last(tokens: Tensor, count: int) -> Tensor:
    """The last tokens of each sequence, as (batch, 1, count), with -1 where it has too few."""
    return torch.constant_pad_nd(tokens, [count, 0], -1)[:, tokens.size(1) :].unsqueeze(1)
