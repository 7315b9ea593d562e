"""Opens files of arrays. Their data stays on disk until a slice is asked for."""

import math
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib import format as npy

from ..passes.errors import CalibrationError, JitquantError, last_line
from ..runtime.archive_formats import is_archive
from ..runtime.extras import require


class ZippedArray:
    """A member of an ``.npz`` file, which is decompressed a few rows at a time."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self._file = archive.open(name)
        is_first_version = npy.read_magic(self._file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        self.shape, self.is_column_major, self.dtype = read_header(self._file)
        self.ndim = len(self.shape)
        self._start = self._file.tell()
        stored = archive.getinfo(name).file_size - self._start
        if not self.dtype.hasobject and stored < math.prod(self.shape) * self.dtype.itemsize:
            raise ValueError(f"{name} is cut short")

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        row_bytes = int(np.prod(self.shape[1:])) * self.dtype.itemsize
        self._file.seek(self._start + start * row_bytes)
        data = self._file.read((stop - start) * row_bytes)
        return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape[1:])


ARRAYS = (torch.Tensor, np.ndarray, ZippedArray)
Array = torch.Tensor | np.ndarray | ZippedArray


def to_tensor(array: Array, rows: slice | None = None) -> torch.Tensor:
    """A private copy of some rows, or of the whole array."""
    part = array[rows or slice(None)] if array.ndim else array
    if isinstance(part, torch.Tensor):
        return part.detach().clone()
    assert isinstance(part, np.ndarray)
    if part.dtype.kind not in "biufc":
        raise CalibrationError(f"An array holds {part.dtype.name} values, but a model takes numbers.")
    return torch.from_numpy(np.array(part, part.dtype.newbyteorder("="), order="C"))


def _read_npy(path: Path) -> Any:
    with path.open("rb") as file:
        npy.read_magic(file)
    return np.load(path, mmap_mode="r", allow_pickle=False)


def _read_npz(path: Path) -> Any:
    archive = zipfile.ZipFile(path)
    arrays: dict[str, Array] = {}
    for name in archive.namelist():
        if name.endswith("/") or Path(name).name.startswith("."):
            continue
        array = ZippedArray(archive, name)
        has_rows = array.ndim and not array.is_column_major and not array.dtype.hasobject
        arrays[name.removesuffix(".npy")] = array if has_rows else npy.read_array(archive.open(name))
    unnamed = [f"arr_{index}" for index in range(len(arrays))]
    return tuple(arrays[name] for name in unnamed) if set(unnamed) == set(arrays) else arrays


def _read_torch(path: Path) -> Any:
    if is_archive(path):
        raise CalibrationError(f"{path} is a TorchScript model, not data.")
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        if "GLOBAL" not in str(error):
            raise ValueError("it is damaged, or torch.save did not write it with its defaults") from error
        raise CalibrationError(
            f"{path} holds more than tensors, and reading it could run code. Save only tensors, in "
            "lists, tuples or dicts; convert arrays with torch.from_numpy."
        ) from error


READERS: dict[str, Callable[[Path], Any]] = {
    ".npy": _read_npy,
    ".npz": _read_npz,
    ".pt": _read_torch,
    ".pth": _read_torch,
    ".safetensors": lambda path: require("safetensors.torch", "data").load_file(path),
}


def read_arrays(path: Path) -> Any:
    """An array, or lists, tuples and dicts of them."""
    suffix = path.suffix.lower()
    if suffix not in READERS:
        raise CalibrationError(
            f"{path} is not a kind of file that holds samples. Give a {', '.join(READERS)} file, a "
            "folder of those, or a folder of images."
        )
    try:
        return READERS[suffix](path)
    except JitquantError:
        raise
    except Exception as error:
        raise CalibrationError(
            f"{path} cannot be read as a {suffix} file of numbers ({last_line(error)}). It may be cut "
            "short or damaged. Copy or save it again."
        ) from error
