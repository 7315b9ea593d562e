"""The methods that users call on a generator. Torch compiles these classes, and a result holds their code."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .logits_processors import Context
from .sampling import Sampling
from .search import BeamSearch, GreedySearch, Start


class Length(nn.Module):
    """Gives the length at which ``generate`` stops. A ``max_length`` of 0 leaves that to the new tokens."""

    def __init__(self, max_new_tokens: int, max_length: int) -> None:
        super().__init__()
        self.max_new_tokens, self.max_length = max_new_tokens, max_length

    def forward(self, prompt_length: int, max_new_tokens: int | None) -> int:
        if max_new_tokens is not None:
            if max_new_tokens < 0:
                raise ValueError("max_new_tokens cannot be negative.")
            return prompt_length + max_new_tokens
        if self.max_length == 0:
            return prompt_length + self.max_new_tokens
        if prompt_length >= self.max_length:
            raise ValueError(f"The prompt fills the max_length of {self.max_length}. Give max_new_tokens.")
        return self.max_length


class Opening(nn.Module):
    """The decoder prefix of an encoder-decoder. With ``languages``, the likeliest is its second token.

    With ``completes``, the start token is prepended to a user's prefix that lacks it.
    """

    def __init__(self, tokens: Sequence[int], languages: Sequence[int] = (), completes: bool = False) -> None:
        super().__init__()
        self.tokens, self.languages = torch.tensor([tokens]), torch.tensor(languages, dtype=torch.long)
        self.completes, self.length = completes, len(tokens) + bool(languages)

    def forward(self, given: Tensor) -> Tensor:
        if self.completes and bool((given[:, :1] != self.tokens).all()):
            return torch.cat([self.tokens.expand(given.size(0), 1), given], 1)
        return given


class Parts(NamedTuple):
    greedy: GreedySearch
    beam: BeamSearch | None
    length: Length
    end_tokens: list[int]


class _Generator(nn.Module):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.core, self.stepper = parts.greedy.stepper.core, parts.greedy.stepper
        self.greedy, self.beam, self.length, end_tokens = parts
        self.end_tokens = torch.tensor(end_tokens, dtype=torch.long)

    @torch.jit.export
    def step(self, tokens: Tensor, cache: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Append a token to each sequence, and give the logits of the next with the longer cache."""
        tokens = tokens.unsqueeze(1) if tokens.dim() == 1 else tokens
        return self._next(tokens, torch.ones_like(tokens), cache)

    def _next(self, tokens: Tensor, mask: Tensor, cache: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        logits, grown = self.stepper(tokens, mask, cache, -1)
        return logits[:, -1], grown + cache[len(grown) :]

    def _search(
        self,
        source: Tensor,
        start: Start,
        max_new_tokens: int | None,
        end_tokens: list[int] | None,
        sampling: Sampling,
        beams: int,
        repetition_penalty: float,
        prompt_lookup: bool,
    ) -> Tensor:
        temperature, top_k, top_p, min_p = sampling
        if not (temperature >= 0) & (top_k >= 0):
            raise ValueError("temperature and top_k cannot be negative.")
        if not (top_p >= 0) & (top_p <= 1) & (min_p >= 0) & (min_p <= 1):
            raise ValueError("top_p and min_p must be between 0 and 1.")
        if beams < 1:
            raise ValueError("num_beams must be at least 1.")
        if not repetition_penalty > 0:
            raise ValueError("repetition_penalty must be positive.")
        ends = self.end_tokens if end_tokens is None else torch.tensor(end_tokens, dtype=torch.long)
        length = start.tokens.size(1)
        context = Context(source, ends, length, self.length(length, max_new_tokens), repetition_penalty)
        if self.beam is not None:
            if (beams > 1) & ((temperature == 0) | self.beam.samples):
                found: Tensor = self.beam(start, context, sampling, beams)
                return found
        elif beams > 1:
            raise ValueError(
                "This result has no beam search, as its model asks for none. Set num_beams in the model's "
                "generation_config.json, and quantize it again."
            )
        tokens: Tensor = self.greedy(start, context, sampling, prompt_lookup)
        return tokens


class Decoder(_Generator):
    """A prompt that comes with no mask is padded wherever it holds ``masked_token``."""

    def __init__(self, parts: Parts, masked_token: int) -> None:
        super().__init__(parts)
        self.masked_token = masked_token

    def forward(self, source: Tensor, attention_mask: Tensor | None = None) -> dict[str, Tensor]:
        mask = _mask_of_prompt(source, attention_mask, -1)
        return {"logits": self.stepper(source, mask, self.stepper.begin(source, mask), 0)[0]}

    @torch.jit.export
    def prompt(self, source: Tensor, attention_mask: Tensor | None = None) -> tuple[Tensor, list[Tensor]]:
        """The logits of the token that follows each prompt, and the cache for ``step``."""
        _, tokens, mask, cache = self._start(source, attention_mask)
        return self._next(tokens, mask, cache)

    @torch.jit.export
    def generate(
        self,
        source: Tensor,
        attention_mask: Tensor | None = None,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int = 0,
        end_tokens: list[int] | None = None,
        top_p: float = 1.0,
        min_p: float = 0.0,
        num_beams: int = 1,
        repetition_penalty: float = 1.0,
        prompt_lookup: bool = True,
    ) -> Tensor:
        """Each prompt as it was given, followed by its new tokens."""
        start, sampling = self._start(source, attention_mask), Sampling(temperature, top_k, top_p, min_p)
        tokens = self._search(
            source.long(),
            start,
            max_new_tokens,
            end_tokens,
            sampling,
            num_beams,
            repetition_penalty,
            prompt_lookup,
        )
        return torch.cat([source, tokens[:, source.size(1) :]], 1)

    def _start(self, source: Tensor, attention_mask: Tensor | None) -> Start:
        # New tokens must follow the last real one, on whichever side the tokenizer has padded.
        mask = _mask_of_prompt(source, attention_mask, self.masked_token)
        mask, order = torch.sort(mask, dim=1, stable=True)
        tokens, first = source.long().gather(1, order), -max(int(mask.sum(1).max()), 1)
        unread, unread_mask = tokens[:, first:], mask[:, first:]
        cache = self.stepper.begin(unread, unread_mask)
        return Start(tokens.masked_fill(mask == 0, -1), unread, unread_mask, cache)


class EncoderDecoder(_Generator):
    """The last axis of the encoder's input has a size in ``sizes``. ``size_error`` has a {} for any other."""

    def __init__(self, parts: Parts, opening: Opening, sizes: range, size_error: str) -> None:
        super().__init__(parts)
        self.opening, self.size_error = opening, size_error
        self.min_size, self.max_size = sizes[0], sizes[-1]

    def forward(
        self, source: Tensor, attention_mask: Tensor | None = None, decoder_input_ids: Tensor | None = None
    ) -> dict[str, Tensor]:
        cache = self._encoded(source, attention_mask)
        tokens = self._opened(cache) if decoder_input_ids is None else decoder_input_ids
        return {"logits": self.stepper(tokens, torch.ones_like(tokens), cache, 0)[0]}

    @torch.jit.export
    def prompt(
        self, source: Tensor, attention_mask: Tensor | None = None, decoder_input_ids: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """The logits of the token that follows the decoder's opening, and the cache for ``step``."""
        _, tokens, mask, cache = self._start(self._encoded(source, attention_mask), decoder_input_ids)
        return self._next(tokens, mask, cache)

    @torch.jit.export
    def generate(
        self,
        source: Tensor,
        attention_mask: Tensor | None = None,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int = 0,
        end_tokens: list[int] | None = None,
        decoder_input_ids: Tensor | None = None,
        top_p: float = 1.0,
        min_p: float = 0.0,
        num_beams: int = 1,
        repetition_penalty: float = 1.0,
        prompt_lookup: bool = True,
    ) -> Tensor:
        """The decoder's opening, followed by its new tokens."""
        start = self._start(self._encoded(source, attention_mask), decoder_input_ids)
        sampling = Sampling(temperature, top_k, top_p, min_p)
        return self._search(
            source, start, max_new_tokens, end_tokens, sampling, num_beams, repetition_penalty, prompt_lookup
        )

    def _start(self, cache: list[Tensor], given: Tensor | None) -> Start:
        tokens = self._opened(cache) if given is None else self.opening(given.long())
        return Start(tokens, tokens, torch.ones_like(tokens), cache)

    def _encoded(self, source: Tensor, mask: Tensor | None) -> list[Tensor]:
        if (source.dim() < 2) | (source.numel() == 0):
            raise ValueError("The encoder's input is a batch of at least one item, none of them empty.")
        if (source.size(-1) < self.min_size) | (source.size(-1) > self.max_size):
            raise ValueError(self.size_error.format(source.size(-1)))
        mask = torch.ones(source.shape[:2], dtype=torch.long) if mask is None else mask.long()
        return self.stepper.begin(source, mask)

    def _opened(self, cache: list[Tensor]) -> Tensor:
        tokens, languages = self.opening.tokens.repeat(cache[0].size(0), 1), self.opening.languages
        if languages.size(0) > 0:
            logits = self.step(tokens[:, :1], cache)[0].index_select(1, languages)
            return torch.cat([tokens[:, :1], languages[logits.argmax(1, keepdim=True)], tokens[:, 1:]], 1)
        return tokens


def _mask_of_prompt(tokens: Tensor, mask: Tensor | None, masked_token: int) -> Tensor:
    if (tokens.dim() != 2) | (tokens.numel() == 0):
        raise ValueError("A prompt is a batch of one or more sequences, each of at least one token.")
    mask = tokens != masked_token if mask is None else mask
    if mask.shape != tokens.shape:
        raise ValueError("The attention mask must have the shape of the prompt.")
    return mask.long()
