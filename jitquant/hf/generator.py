"""TorchScript that generates tokens around a traced decoder; ``decoders`` describes that ``core``.

Torch compiles these classes, and a result holds their code.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule


@dataclass(frozen=True)
class Rules:
    """How a model wants its tokens chosen. Each list is empty, and each count 0, where there is no such rule.

    ``opening`` has the candidates for each token that an encoder's decoder starts with. No run of
    ``unrepeated_run`` tokens comes twice.
    """

    opening: list[list[int]]
    end_tokens: list[int]
    pad_token: int
    banned: list[int]
    banned_at_first: list[int]
    forced_at_first: list[int]
    forced_at_last: list[int]
    repetition_penalty: float
    unrepeated_run: int
    least_length: int
    least_new_tokens: int
    most_positions: int


class _Generator(nn.Module):
    opening: list[list[int]]
    end_tokens: list[int]
    pad_token: int
    banned: list[int]
    banned_at_first: list[int]
    forced_at_first: list[int]
    forced_at_last: list[int]
    repetition_penalty: float
    unrepeated_run: int
    least_length: int
    least_new_tokens: int
    most_positions: int

    def __init__(self, core: ScriptModule, rules: Rules) -> None:
        super().__init__()
        self.core = core
        vars(self).update(vars(rules))

    @torch.jit.export
    def step(self, tokens: Tensor, cache: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Append a token to each sequence, and give the logits of the next with the longer cache."""
        tokens = tokens.unsqueeze(1) if tokens.dim() == 1 else tokens
        return self._next(tokens, torch.ones_like(tokens), cache)

    def _next(self, tokens: Tensor, mask: Tensor, cache: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        logits, grown = self.core(tokens, mask, cache, torch.tensor(-1))
        return logits[:, -1], grown + cache[len(grown) :]

    def _continue(
        self,
        start: tuple[Tensor, Tensor, list[Tensor]],
        max_new_tokens: int,
        temperature: float,
        top_k: int,
        end_tokens: list[int] | None,
    ) -> Tensor:
        if max_new_tokens < 0 or top_k < 0 or not temperature >= 0:
            raise ValueError("max_new_tokens, temperature and top_k cannot be negative.")
        tokens, logits, cache = start
        ends = torch.tensor(self.end_tokens if end_tokens is None else end_tokens, dtype=torch.long)
        has_ended = torch.zeros(tokens.size(0), dtype=torch.bool)
        count = min(max_new_tokens, max(1, self.most_positions - tokens.size(1)))
        fewest = self.least_new_tokens if self.least_new_tokens > 0 else self.least_length - tokens.size(1)
        for index in range(count):
            scores = self._forced(logits, tokens.size(1), index == count - 1)
            if scores is None:
                scores = self._ruled(logits, tokens, index == 0)
                scores = _without(scores, ends) if index < fewest else scores
            token = _chosen(scores, temperature, top_k).masked_fill(has_ended, self.pad_token)
            tokens = torch.cat([tokens, token.unsqueeze(1)], 1)
            has_ended = has_ended | torch.isin(token, ends)
            if index == count - 1 or bool(has_ended.all()):
                break
            logits, cache = self.step(token, cache)
        return tokens

    def _forced(self, logits: Tensor, length: int, is_last: bool) -> Tensor | None:
        if is_last and len(self.forced_at_last) > 0:
            return _only(logits, self.forced_at_last)
        if length == 1 and len(self.forced_at_first) > 0:
            return _only(logits, self.forced_at_first)
        return None

    def _ruled(self, logits: Tensor, tokens: Tensor, is_first: bool) -> Tensor:
        """``tokens`` are negative where a prompt is padded."""
        if self.repetition_penalty != 1.0:
            seen = torch.where(tokens < 0, tokens[:, -1:], tokens)
            used, penalty = logits.gather(1, seen), self.repetition_penalty
            logits = logits.scatter(1, seen, torch.where(used < 0, used * penalty, used / penalty))
        if 0 < self.unrepeated_run <= tokens.size(1):
            logits = _without_repeats(logits, tokens, self.unrepeated_run)
        banned = self.banned + self.banned_at_first if is_first else self.banned
        return _without(logits, torch.tensor(banned)) if len(banned) > 0 else logits


class Decoder(_Generator):
    def forward(self, source: Tensor, attention_mask: Tensor | None = None) -> dict[str, Tensor]:
        mask = _mask_of_prompt(source, attention_mask)
        logits, _ = self.core(source, mask, self.core.begin(source, mask), torch.tensor(0))
        return {"logits": logits}

    @torch.jit.export
    def prompt(self, source: Tensor, attention_mask: Tensor | None = None) -> tuple[Tensor, list[Tensor]]:
        """The logits of the token that follows each prompt, and the cache for ``step``."""
        tokens, mask = _padded_on_the_left(source, _mask_of_prompt(source, attention_mask))
        return self._next(tokens, mask, self.core.begin(tokens, mask))

    @torch.jit.export
    def generate(
        self,
        source: Tensor,
        attention_mask: Tensor | None = None,
        max_new_tokens: int = 32,
        temperature: float = 0.0,
        top_k: int = 0,
        end_tokens: list[int] | None = None,
    ) -> Tensor:
        """Each prompt as it was given, followed by its new tokens."""
        tokens, mask = _padded_on_the_left(source, _mask_of_prompt(source, attention_mask))
        logits, cache = self._next(tokens, mask, self.core.begin(tokens, mask))
        start = tokens.masked_fill(mask == 0, -1), logits, cache
        tokens = self._continue(start, max_new_tokens, temperature, top_k, end_tokens)
        return torch.cat([source, tokens[:, source.size(1) :]], 1)


class EncoderDecoder(_Generator):
    def forward(
        self, source: Tensor, attention_mask: Tensor | None = None, decoder_input_ids: Tensor | None = None
    ) -> dict[str, Tensor]:
        cache = self.core.begin(source, _mask_for(source, attention_mask))
        tokens = self._opened(cache)[0] if decoder_input_ids is None else decoder_input_ids
        logits, _ = self.core(tokens, torch.ones_like(tokens), cache, torch.tensor(0))
        return {"logits": logits}

    @torch.jit.export
    def prompt(
        self, source: Tensor, attention_mask: Tensor | None = None, decoder_input_ids: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """The logits of the token that follows the decoder's opening, and the cache for ``step``."""
        _, logits, cache = self._start(source, attention_mask, decoder_input_ids)
        return logits, cache

    @torch.jit.export
    def generate(
        self,
        source: Tensor,
        attention_mask: Tensor | None = None,
        max_new_tokens: int = 32,
        temperature: float = 0.0,
        top_k: int = 0,
        end_tokens: list[int] | None = None,
        decoder_input_ids: Tensor | None = None,
    ) -> Tensor:
        """The decoder's opening, followed by its new tokens."""
        start = self._start(source, attention_mask, decoder_input_ids)
        return self._continue(start, max_new_tokens, temperature, top_k, end_tokens)

    def _start(
        self, source: Tensor, attention_mask: Tensor | None, tokens: Tensor | None
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        cache = self.core.begin(source, _mask_for(source, attention_mask))
        if tokens is None:
            return self._opened(cache)
        logits, cache = self.step(tokens, cache)
        return tokens, logits, cache

    def _opened(self, cache: list[Tensor]) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The opening's tokens, with the logits and the cache after them. Whisper picks a language here."""
        tokens: list[Tensor] = []
        logits = torch.zeros(cache[0].size(0), self.opening[0][0] + 1)
        for candidates in self.opening:
            tokens.append(_only(logits, candidates).argmax(1))
            logits, cache = self.step(tokens[-1], cache)
        return torch.stack(tokens, 1), logits, cache


def _mask_for(source: Tensor, mask: Tensor | None) -> Tensor:
    return torch.ones(source.shape[:2], dtype=torch.long) if mask is None else mask.long()


def _mask_of_prompt(tokens: Tensor, mask: Tensor | None) -> Tensor:
    if tokens.dim() != 2 or tokens.size(1) == 0:
        raise ValueError("A prompt is a batch of sequences, each of at least one token.")
    if mask is not None and mask.shape != tokens.shape:
        raise ValueError("The attention mask must have the shape of the prompt.")
    return _mask_for(tokens, mask)


def _padded_on_the_left(tokens: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """New tokens must follow the last real one, on whichever side the tokenizer has padded."""
    mask, order = torch.sort(mask, dim=1, stable=True)
    return tokens.gather(1, order), mask


def _only(logits: Tensor, tokens: list[int]) -> Tensor:
    allowed = torch.tensor(tokens)
    return torch.full_like(logits, float("-inf")).index_copy(1, allowed, logits.index_select(1, allowed))


def _without(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.index_fill(1, tokens, float("-inf"))


def _without_repeats(logits: Tensor, tokens: Tensor, length: int) -> Tensor:
    """Bans each token that would complete a run of this length for the second time."""
    runs = tokens.unfold(1, length, 1)
    begun = runs[:, -1:, 1:]
    is_repeat = (runs[:, :, :-1] == begun).all(2) & (runs[:, :, 0] >= 0)
    bans = torch.where(is_repeat, float("-inf"), 0.0)
    return logits.scatter_add(1, runs[:, :, -1].clamp(min=0), bans)


def _chosen(scores: Tensor, temperature: float, top_k: int) -> Tensor:
    if temperature == 0:
        return scores.argmax(1)
    if 0 < top_k < scores.size(1):
        scores = scores.masked_fill(scores < scores.topk(top_k, 1)[0][:, -1:], float("-inf"))
    # Less their greatest, the scores cannot overflow at a low temperature.
    chances = ((scores - scores.amax(1, keepdim=True)) / temperature).softmax(1)
    return torch.multinomial(chances, 1).squeeze(1)
