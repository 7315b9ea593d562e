"""A file or a folder as a sequence of samples."""

import bisect
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..passes.errors import CalibrationError, ConfigError
from ..passes.ir import types
from ..passes.ir.signatures import Signature
from ..runtime import models
from ..runtime.archive_formats import damage_in
from ..runtime.binding import Parameters
from ..runtime.calls import signature_of
from . import audio, readings
from .arguments import is_list_of_samples
from .arrays import ARRAYS, READERS, read_arrays
from .folders import HIDDEN, check_limit, evenly_spaced, files_at, readable
from .images import SUFFIXES, ImageFormat, read_image
from .readings import Reading


def read_samples(
    path: str | os.PathLike[str],
    model: models.Model,
    *,
    method: str = "forward",
    layout: str = "auto",
    images: ImageFormat | None = None,
    limit: int | None = None,
) -> Sequence[Any]:
    """The samples in a file or a folder, as inputs for one of the model's methods.

    Args:
        path: A ``.npy``, ``.npz``, ``.pt`` or ``.safetensors`` file, a folder of those, or a folder
            of images. Each sample is read when it is needed.
        model: A copy of it is run on a few samples, to find their batch axis and dtype.
        layout: What an array holds: ``samples`` or ``batches`` along its first axis, ``one-sample``
            or ``one-batch``. With ``auto``, the first that the model accepts.
        images: How to prepare images. A method that takes a list of tensors, as a detector does, gets lists
            of one unbatched image, by default at its own size and with values from 0 to 1.
        limit: Take at most this many samples, evenly spaced.
    """
    if layout != "auto" and layout not in readings.LAYOUTS:
        raise ConfigError(f"There is no layout {layout!r}. Choose auto, {', '.join(readings.LAYOUTS)}.")
    check_limit(limit)
    path, model = Path(path), models.compiled(model)
    signature = signature_of(model, method)
    files = _find_files(path)
    if files[0].suffix.lower() in SUFFIXES:
        return FileSamples(path, len(files), _image_reader(path, files, images, signature), limit)
    if images is not None:
        raise CalibrationError(f"{path} holds arrays, which image options do not apply to.")
    arrays = _ArrayFiles(files, readings.Prober(model, method, layout))
    if not arrays.ends[-1]:
        raise CalibrationError(f"{path} holds no samples. Give at least one; 100 is typical.")
    # A list that does not fit should fail now too, and not at its first use.
    arrays.sample(0)
    return FileSamples(path, arrays.ends[-1], arrays.sample, limit)


def _image_reader(
    path: Path, files: Sequence[Path], form: ImageFormat | None, signature: Signature
) -> Callable[[int], Any]:
    if Parameters.of(signature).sole_kind and signature.arguments[0].type == types.list_of(types.TENSOR):
        return lambda index: list(read_image(files[index], form or ImageFormat()))
    if form is None:
        raise CalibrationError(
            f"{path} holds images, so say how the model expects them: --imagenet, or --resize, "
            "--crop, --mean and --std (in Python, images=ImageFormat(...))."
        )
    return lambda index: read_image(files[index], form)


def is_among_samples(file: Path, folder: Path) -> bool:
    """Whether reading ``folder`` would read ``file``, now or once that is written."""
    if file.exists():
        return any(file.samefile(found) for found in files_at(folder) if _is_sample(found))
    file, folder = (Path(os.path.realpath(path)) for path in (file, folder))
    if not (_is_sample(file) and file.is_relative_to(folder)):
        return False
    return not any(part.startswith(HIDDEN) for part in file.relative_to(folder).parts)


def _is_sample(file: Path) -> bool:
    return file.suffix.lower() in (*SUFFIXES, *audio.SUFFIXES, *READERS)


def _find_files(path: Path) -> list[Path]:
    """Files of one kind. In a folder, hidden files and those of unknown kinds are passed over."""
    found = files_at(path)
    if not path.is_dir():
        return found
    pictures = [file for file in found if file.suffix.lower() in SUFFIXES]
    arrays = [file for file in found if file.suffix.lower() in READERS]
    if pictures and arrays:
        raise CalibrationError(
            f"{path} holds both images ({pictures[0].name}) and arrays ({arrays[0].name}). "
            "Keep the samples in a folder of their own."
        )
    if not pictures and not arrays:
        raise CalibrationError(f"{path} holds no images and no {', '.join(READERS)} files.")
    return readable(path, found, SUFFIXES if pictures else READERS)


class FileSamples(Sequence[Any]):
    def __init__(self, path: Path, count: int, read: Callable[[int], Any], limit: int | None) -> None:
        self.path, self._read = path, read
        self._indices = evenly_spaced(range(count), limit)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        chosen = self._indices[index]
        return list(map(self._read, chosen)) if isinstance(index, slice) else self._read(chosen)


class _ArrayFiles:
    """Numbers the samples of many files, of which one is open at a time."""

    def __init__(self, files: list[Path], prober: readings.Prober) -> None:
        for file in files:
            if damage := damage_in(file):
                raise CalibrationError(f"{file} {damage}")
        self._files, self._prober = files, prober
        self._open = functools.lru_cache(maxsize=1)(self._index)
        self.ends = list(itertools.accumulate(self._open(file)[0] for file in files))

    def sample(self, index: int) -> dict[str, Any]:
        position = bisect.bisect_right(self.ends, index)
        _, read = self._open(self._files[position])
        return read(index - (self.ends[position - 1] if position else 0))

    def _index(self, file: Path) -> tuple[int, Callable[[int], dict[str, Any]]]:
        """How many samples a file has, and how to read one."""
        content = read_arrays(file)
        if isinstance(content, ARRAYS) and 0 in content.shape:
            content = []
        if is_list_of_samples(content, self._prober.parameters):
            return len(content), lambda index: readings.sample(*self._match(file, content[index], False), 0)
        arguments, reading = self._match(file, content, True)
        return readings.count(arguments, reading), functools.partial(readings.sample, arguments, reading)

    def _match(self, file: Path, record: Any, may_be_stacked: bool) -> tuple[dict[str, Any], Reading]:
        try:
            return self._prober.interpret(record, may_be_stacked)
        except CalibrationError as error:
            raise CalibrationError(f"{file} does not fit the model: {str(error).rstrip('.')}.") from error
