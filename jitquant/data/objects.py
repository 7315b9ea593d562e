"""Takes texts, conversations, images and recordings from Python objects, such as a dataset's column."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np

from ..passes.errors import CalibrationError
from ..runtime.extras import require
from . import audio, chats, images
from .folders import check_limit, evenly_spaced


def rows_of(source: Any, columns: Sequence[str], limit: int) -> list[Any]:
    """At most ``limit`` samples: evenly spaced if ``source`` can be indexed, and otherwise its first."""
    check_limit(limit)
    if isinstance(source, Mapping | bytes) or not (isinstance(source, Iterable) or _is_indexed(source)):
        raise CalibrationError(
            f"Calibration data is a path or an iterable of samples, not a {type(source).__name__}."
        )
    if _is_indexed(source):
        # Pandas would look a number up among its labels.
        by_position = getattr(source, "iloc", source)
        rows = [by_position[index] for index in evenly_spaced(range(len(source)), limit)]
    else:
        rows = list(itertools.islice(source, limit))
    if not rows:
        raise CalibrationError("The calibration data is empty. Give at least one sample; 100 is typical.")
    return [_picked(row, columns) for row in rows] if columns else rows


def _is_indexed(source: Any) -> bool:
    return isinstance(source, Sized) and hasattr(source, "__getitem__")


def _picked(row: Any, columns: Sequence[str]) -> Any:
    try:
        cells = tuple(row[column] for column in columns)
    except (KeyError, IndexError, TypeError) as error:
        raise CalibrationError(f"{_shown(row)} has no column {' or '.join(map(repr, columns))}.") from error
    return cells[0] if len(cells) == 1 else cells


def _shown(sample: Any) -> str:
    keys = f" with the keys {', '.join(map(str, sample.keys()))}" if hasattr(sample, "keys") else ""
    return f"A sample of the type {type(sample).__name__}{keys}"


def texts_of(rows: Sequence[Any], has_turns: bool) -> list[tuple[str, ...]]:
    """A text or a pair for each row that is not blank. With ``has_turns``, several texts are a chat."""
    texts = [_text_of(row, has_turns) for row in rows if row is not None]
    if kept := [text for text in texts if all(part.strip() for part in text)]:
        return kept
    raise CalibrationError("Every text of the calibration data is blank.")


def _text_of(row: Any, has_turns: bool) -> tuple[str, ...]:
    if isinstance(row, str):
        return (chats.encodable(row),)
    parts = list(row) if isinstance(row, list | tuple | np.ndarray) else []
    if parts and all(isinstance(part, str) for part in parts):
        parts = list(map(chats.encodable, parts))
        return tuple(parts) if len(parts) <= 2 and not has_turns else (chats.from_turns(parts),)
    if chat := chats.from_messages(parts):
        return (chat,)
    raise CalibrationError(
        f"{_shown(row)} is not a text, a pair of texts or a list of messages. If it is a row of a table, "
        "pass columns."
    )


def image_of(item: Any, mode: str) -> Any:
    """A Pillow image in this mode. An array is left to the processor."""
    if isinstance(item, str | os.PathLike):
        return images.decode_image(Path(item), mode)
    if isinstance(item, require("PIL.Image", "hf").Image):
        return item.convert(mode)
    if not hasattr(item, "ndim"):
        raise CalibrationError(f"{_shown(item)} is not an image. If it is a row of a table, pass columns.")
    return item


def waveform_of(item: Any, rate: int) -> np.ndarray:
    """Mono float32 samples, ``rate`` to the second. A bare array is taken to have that rate."""
    if isinstance(item, str | os.PathLike):
        return audio.read_audio(Path(item), rate)
    try:
        is_bare = hasattr(item, "ndim") or isinstance(item, list)
        samples, own_rate = (item, rate) if is_bare else (item["array"], item["sampling_rate"])
    except (KeyError, TypeError) as error:
        raise CalibrationError(
            f"{_shown(item)} is not a recording. Give a path, an array, or a dict of array and "
            "sampling_rate. If it is a row of a table, pass columns."
        ) from error
    waveform = np.asarray(samples)
    if waveform.ndim != 1 or waveform.dtype.kind != "f" or not waveform.size:
        raise CalibrationError(
            f"A recording is one channel of floats from -1 to 1, and this one is {waveform.dtype} of the "
            f"shape {waveform.shape}."
        )
    waveform = waveform.astype(np.float32)
    return waveform if own_rate == rate else require("soxr", "hf").resample(waveform, own_rate, rate)
