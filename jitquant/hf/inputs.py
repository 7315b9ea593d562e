"""Feeds text, images or audio through a model's own tokenizer or processor."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..data import audio, images, objects
from ..data.chats import Chat
from ..data.folders import find_files
from ..data.texts import read_texts
from ..passes.errors import CalibrationError, JitquantError, last_line
from ..runtime.extras import require
from .pretrained import Modality, Pretrained

Batch = dict[str, Tensor]
# A file or a folder, or the samples themselves.
Source = str | os.PathLike[str] | Iterable[Any]

# A generator takes fewer samples, as each one covers many positions and is slow to run.
SAMPLES, SAMPLES_OF_A_GENERATOR = 100, 32
_MAX_TOKENS = 512
# Each of a generator's tokens has a row of logits as long as the vocabulary.
_MAX_PROMPT_TOKENS = 256
# Tokenizers read all of a text before they cut it, so it is first cut where no token could still be used.
_MAX_CHARACTERS_IN_TOKEN = 32
_MAX_SECONDS = 30
_EXAMPLE_TEXTS: list[tuple[str, ...]] = [
    ("The quick brown fox jumps over the lazy dog by the river.",),
    ("It is short.",),
]


class Batches(Sequence[Batch]):
    """Batches that are read and processed on demand."""

    def __init__(self, groups: Sequence[Any], process: Callable[[Any], Batch]) -> None:
        self._groups, self._process = groups, process

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, index: Any) -> Any:
        return self._process(self._groups[index])


def read(pretrained: Pretrained, source: Source, columns: Sequence[str], limit: int | None) -> Batches:
    if limit is None:
        limit = SAMPLES_OF_A_GENERATOR if pretrained.generates else SAMPLES
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    rows = [] if path else objects.rows_of(source, columns, limit)
    if pretrained.modality is Modality.TEXT:
        if len(columns) > 2:
            raise CalibrationError("A tokenizer takes one text or a pair, so give at most two columns.")
        texts = read_texts(path, columns, limit) if path else objects.texts_of(rows, pretrained.generates)
        # Texts come alone and in padded batches, as they will when the model is served. But what a decoder
        # computes at its padding is noise, which repair would try to preserve.
        groups = _grouped(texts, (1,) if pretrained.generates else (1, 3))
        return Batches(list(groups), _tokenizing(pretrained))
    if path:
        if columns:
            raise CalibrationError(
                f"{pretrained.name} takes {pretrained.modality.value}, which have no --column."
            )
        suffixes = images.SUFFIXES if pretrained.modality is Modality.IMAGES else audio.SUFFIXES
        rows = find_files(path, suffixes, pretrained.modality.value, limit)
    return Batches(rows, lambda item: _from_medium(pretrained, item))


def example_batch(pretrained: Pretrained, is_square: bool = True) -> Batch:
    """A batch of two to trace on. With it a model's graph is the same whatever its calibration data."""
    if pretrained.modality is Modality.TEXT:
        return _tokenizing(pretrained)(_EXAMPLE_TEXTS)
    random = np.random.default_rng(0)
    if pretrained.modality is Modality.IMAGES:
        pixels = random.integers(256, size=(2, 256, 256 if is_square else 320, 3), dtype=np.uint8)
        return _processed(pretrained, list(map(require("PIL.Image", "hf").fromarray, pixels)))
    waves = random.normal(0, 0.1, (2, pretrained.processor.sampling_rate)).astype(np.float32)
    return _processed(pretrained, list(waves))


def _grouped(texts: list[tuple[str, ...]], sizes: Sequence[int]) -> Iterator[list[tuple[str, ...]]]:
    rest = iter(texts)
    for size in itertools.cycle(sizes):
        if not (group := list(itertools.islice(rest, size))):
            return
        yield group


def _tokenizing(pretrained: Pretrained) -> Callable[[list[tuple[str, ...]]], Batch]:
    tokenizer = pretrained.processor
    most = _MAX_PROMPT_TOKENS if pretrained.generates else _MAX_TOKENS
    limit = min(most, tokenizer.model_max_length, pretrained.most_positions or most)
    span = limit * _MAX_CHARACTERS_IN_TOKEN
    used = slice(span) if tokenizer.truncation_side == "right" else slice(-span, None)
    # The stored tokenizer of a sentence-transformers model frames each text by itself.
    has_template = bool(tokenizer.chat_template) and pretrained.pipeline is None

    def encode(sample: tuple[str, ...]) -> dict[str, list[int]]:
        chat = sample[0] if has_template and len(sample) == 1 and isinstance(sample[0], Chat) else None
        texts = [text[used] for text in ([_templated(pretrained, chat)] if chat else sample)]
        options = {"truncation": True, "max_length": limit, "return_attention_mask": True}
        encoded = dict(tokenizer(*texts, add_special_tokens=chat is None, **options))
        # A text that was put through a chat template already may start with the token that is added.
        is_doubled = encoded["input_ids"][:2] == [tokenizer.bos_token_id] * 2
        return {name: row[1:] for name, row in encoded.items()} if is_doubled else encoded

    return lambda samples: dict(tokenizer.pad(list(map(encode, samples)), return_tensors="pt"))


def _templated(pretrained: Pretrained, chat: Chat) -> str:
    awaits_reply = pretrained.model.can_generate() and chat.messages[-1]["role"] != "assistant"
    try:
        text: str = pretrained.processor.apply_chat_template(
            chat.messages, tokenize=False, add_generation_prompt=awaits_reply
        )
    except Exception as error:
        raise CalibrationError(
            f"The chat template of {pretrained.name} refuses the conversation that starts {chat[:60]!r}: "
            f"{last_line(error)}"
        ) from error
    return text


def _from_medium(pretrained: Pretrained, item: Any) -> Batch:
    try:
        if pretrained.modality is Modality.IMAGES:
            return _processed(pretrained, [objects.image_of(item, image_mode(pretrained.model.config))])
        rate = pretrained.processor.sampling_rate
        return _processed(pretrained, [objects.waveform_of(item, rate)[: _MAX_SECONDS * rate]])
    except JitquantError:
        raise
    except Exception as error:
        shown = item if isinstance(item, str | os.PathLike) else f"a {type(item).__name__}"
        raise CalibrationError(f"The model's processor refuses {shown}: {last_line(error)}") from error


def image_mode(config: Any) -> str:
    return "L" if getattr(config, "num_channels", 3) == 1 else "RGB"


def _processed(pretrained: Pretrained, items: list[Any]) -> Batch:
    processor = pretrained.processor
    options = {"sampling_rate": processor.sampling_rate} if pretrained.modality is Modality.AUDIO else {}
    batch = processor(items, **options, return_tensors="pt")
    return {name: value for name, value in batch.items() if isinstance(value, Tensor)}
