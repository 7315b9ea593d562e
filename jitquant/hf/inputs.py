"""Feeds text, images or audio through a model's own tokenizer or processor."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..data import audio, images
from ..data.folders import find_files
from ..data.texts import read_texts
from ..passes.errors import CalibrationError, JitquantError
from ..runtime.calls import last_line
from ..runtime.extras import require
from .pretrained import Medium, Pretrained

Batch = dict[str, Tensor]

# Each of a generator's samples teaches about many positions, and costs as much.
SAMPLES, SAMPLES_OF_A_GENERATOR = 100, 32
_MOST_TOKENS = 512
# Each of a generator's tokens has a row of logits as long as the vocabulary.
_MOST_PROMPT_TOKENS = 256
_MOST_SECONDS = 30
_MADE_UP_TEXTS: list[tuple[str, ...]] = [
    ("The quick brown fox jumps over the lazy dog by the river.",),
    ("It is short.",),
]


class Batches(Sequence[Batch]):
    """Each is read and processed when it is needed."""

    def __init__(self, groups: Sequence[Any], process: Callable[[Any], Batch]) -> None:
        self._groups, self._process = groups, process

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, index: Any) -> Any:
        return self._process(self._groups[index])


def read(pretrained: Pretrained, path: Path, columns: Sequence[str], limit: int | None) -> Batches:
    limit = limit or (SAMPLES_OF_A_GENERATOR if pretrained.generates else SAMPLES)
    if pretrained.medium is Medium.TEXT:
        if len(columns) > 2:
            raise CalibrationError("A tokenizer takes one text or a pair, so give --column at most twice.")
        texts = read_texts(path, columns, limit)
        # Texts come alone and in padded batches, as they will when the model is served. But what a decoder
        # computes at its padding is noise, which repair would try to preserve.
        groups = _grouped(texts, (1,) if pretrained.generates else (1, 3))
        return Batches(list(groups), _tokenizing(pretrained))
    if columns:
        raise CalibrationError(f"{pretrained.name} takes {pretrained.medium.value}, which have no --column.")
    suffixes = images.SUFFIXES if pretrained.medium is Medium.IMAGES else audio.SUFFIXES
    files = find_files(path, suffixes, pretrained.medium.value, limit)
    return Batches(files, lambda file: _from_file(pretrained, file))


def made_up(pretrained: Pretrained) -> Batch:
    """A batch of two to trace on. With it a model's graph is the same whatever its calibration data."""
    if pretrained.medium is Medium.TEXT:
        return _tokenizing(pretrained)(_MADE_UP_TEXTS)
    random = np.random.default_rng(0)
    if pretrained.medium is Medium.IMAGES:
        pixels = random.integers(256, size=(2, 256, 256, 3), dtype=np.uint8)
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
    tokenizer = copy.deepcopy(pretrained.processor)
    if tokenizer.pad_token is None:
        # The mask hides it, so any token will do.
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    limits = [
        _MOST_PROMPT_TOKENS if pretrained.generates else _MOST_TOKENS,
        tokenizer.model_max_length,
        # Some models count their positions from 2.
        pretrained.most_positions and pretrained.most_positions - 2,
        pretrained.pooling.most_tokens if pretrained.pooling else None,
    ]
    options = {"padding": True, "truncation": True, "max_length": min(filter(None, limits))}

    def tokenize(texts: list[tuple[str, ...]]) -> Batch:
        columns = map(list, zip(*texts, strict=True))
        return dict(tokenizer(*columns, **options, return_attention_mask=True, return_tensors="pt"))

    return tokenize


def _from_file(pretrained: Pretrained, file: Path) -> Batch:
    try:
        if pretrained.medium is Medium.IMAGES:
            is_gray = getattr(pretrained.model.config, "num_channels", 3) == 1
            return _processed(pretrained, [images.decode_image(file, "L" if is_gray else "RGB")])
        rate = pretrained.processor.sampling_rate
        return _processed(pretrained, [audio.read_audio(file, rate)[: _MOST_SECONDS * rate]])
    except JitquantError:
        raise
    except Exception as error:
        raise CalibrationError(f"The model's processor refuses {file}: {last_line(error)}") from error


def _processed(pretrained: Pretrained, items: list[Any]) -> Batch:
    processor = pretrained.processor
    options = {"sampling_rate": processor.sampling_rate} if pretrained.medium is Medium.AUDIO else {}
    batch = processor(items, **options, return_tensors="pt")
    return {name: value for name, value in batch.items() if isinstance(value, Tensor)}
