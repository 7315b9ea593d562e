"""Turns recordings into waveforms."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from ..passes.errors import CalibrationError
from ..runtime.extras import require

# These are collected too, so that they get an error and are not skipped silently.
_UNSUPPORTED = frozenset(".m4a .aac .wma .webm .amr".split())
SUFFIXES = _UNSUPPORTED | set(".wav .flac .mp3 .ogg .oga .opus .aif .aiff .aifc .au .caf .sph".split())

_MAX_MINUTES = 120
_BLOCK_FRAMES = 1 << 16
# Libsndfile reads what is left of a WAV, AIFF or AU file, and only notes the loss in its log.
_WRONG_LENGTH = re.compile(r"(?:data|SSND|Data Size|Riff size|riff) *: (\d+) \(should be (\d+)\)")
# A program that writes to a pipe cannot go back to the header, and leaves a length of about 2 or 4 GB there.
_UNKNOWN_LENGTH = 0x7F000000


def read_audio(path: Path, rate: int) -> np.ndarray:
    """Mono float32 samples, ``rate`` to the second. Channels are averaged."""
    if path.suffix.lower() in _UNSUPPORTED:
        raise CalibrationError(
            f"{path} is {path.suffix.lower()} audio, which libsndfile cannot decode. Convert it to WAV or "
            "FLAC, as `ffmpeg -i INPUT OUTPUT.flac` does, and keep only that among the samples."
        )
    soundfile = require("soundfile", "hf")
    try:
        if not path.stat().st_size:
            raise CalibrationError(f"{path} is empty. Remove it, or copy it again.")
        with path.open("rb") as file, soundfile.SoundFile(file) as recording:
            _check_is_whole(path, recording.extra_info)
            waveform = _waveform(path, recording, rate)
    except OSError as error:
        raise CalibrationError(
            f"{path} cannot be opened ({error.strerror}). Check the path and its permissions."
        ) from error
    except soundfile.LibsndfileError as error:
        # Libsndfile's message misleads: for a truncated MP3 it says that the file does not exist.
        raise CalibrationError(
            f"{path} cannot be read as audio. It is damaged or cut short, or in a format that libsndfile "
            "lacks. Remove it, or convert it to WAV or FLAC."
        ) from error
    if not waveform.size:
        raise CalibrationError(f"{path} holds no sound: its length is 0. Remove it.")
    if not np.isfinite(waveform).all():
        raise CalibrationError(f"{path} holds samples that are NaN or infinite. Remove it.")
    return waveform


def _check_is_whole(path: Path, log: str) -> None:
    for declared, present in _WRONG_LENGTH.findall(log):
        # The last byte may be padding.
        if int(present) + 1 < int(declared) < _UNKNOWN_LENGTH:
            raise CalibrationError(
                f"{path} is cut short: it has {present} of its {declared} bytes. Remove it, or copy it again."
            )


def _waveform(path: Path, recording: Any, rate: int) -> np.ndarray:
    """Read in blocks, as a header's length may be wrong, and the stored form is often many times larger."""
    resampler = require("soxr", "hf").ResampleStream(recording.samplerate, rate, 1, dtype="float32")
    # Soundfile would seek after each block, and an MP3 decoder then loses the bits that it carries over.
    recording.seekable = lambda: False
    parts, frames = [], 0
    while True:
        block = recording.read(_BLOCK_FRAMES, dtype="float32", always_2d=True)
        frames += len(block)
        if frames > _MAX_MINUTES * 60 * recording.samplerate:
            raise CalibrationError(
                f"{path} is longer than {_MAX_MINUTES} minutes, the most that is read. Cut it into clips."
            )
        parts.append(resampler.resample_chunk(block.mean(axis=1), last=not len(block)))
        if not len(block):
            return np.concatenate(parts)
