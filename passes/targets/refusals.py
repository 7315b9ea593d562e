"""Run-time checks, for input that the float op refuses and an 8-bit kernel does not.

Such a kernel may give an answer, read past its input, or spoil its packed weight for later calls.
Each check is meant for ``Builder.inline``, and reads only sizes unless it says otherwise.
"""

import torch
from torch import Tensor

from ..ir import Builder, Value


def require_sizes(build: Builder, x: Value, least: list[int]) -> None:
    """Raise unless the last axes are at least this long. A 0 leaves an axis unchecked."""
    for axis, size in enumerate(least, -len(least)):
        if size:
            build.inline(check_length, x, axis, size)


def check_length(x: Tensor, axis: int, least: int) -> None:
    if x.size(axis) < least:
        raise RuntimeError("the input is too small for this layer")


def check_features(x: Tensor, axis: int, features: int) -> None:
    if x.size(axis) != features:
        raise RuntimeError("the input does not have the channels or the width that this layer takes")


def check_dtype(x: Tensor, dtype: torch.dtype) -> None:
    if x.dtype != dtype:
        raise RuntimeError("the input does not have the dtype of this layer's weight")


def check_integers(indices: Tensor) -> None:
    if indices.dtype != torch.int64 and indices.dtype != torch.int32:
        raise RuntimeError("the indices and offsets of an embedding must be int32 or int64")


def check_rows(indices: Tensor, rows: int) -> None:
    """This one reads the indices."""
    if indices.numel() > 0 and (int(indices.min()) < 0 or int(indices.max()) >= rows):
        raise IndexError("an index is out of range for this embedding")
