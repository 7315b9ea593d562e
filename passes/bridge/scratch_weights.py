"""Keeps a large model's float weights in a temporary file, which is mapped into memory.

Most stages read each weight once, so the system can drop those pages whenever it needs the memory.
"""

import contextlib
import mmap
import os
import tempfile
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from . import process

# A model with fewer weights takes under 1 GiB in float32.
LARGE = 2**28
_ALIGNMENT = 64
# The address of each file that is mapped. A map lives as long as any tensor in it.
_MAPS: "weakref.WeakKeyDictionary[mmap.mmap, int]" = weakref.WeakKeyDictionary()


def is_large(max_archive_bytes: int) -> bool:
    """A bound on an archive's size counts each float32 weight twice."""
    return max_archive_bytes >= 8 * LARGE


def move_to_file(model: nn.Module) -> None:
    """Move the parameters of a large model, which keep their order. Without room for them, they stay."""
    parameters = [x for x in model.parameters() if x.is_contiguous() and x.numel() > 0]
    if sum(x.numel() for x in parameters) < LARGE:
        return
    with contextlib.suppress(OSError), tempfile.TemporaryFile(prefix="jitquant-") as file:
        # Matrices come first, so that no bias lies between those that a pass may join.
        parameters.sort(key=lambda x: x.dim() < 2)
        offsets = []
        for parameter in parameters:
            offsets.append(file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR))
            file.write(parameter.detach().flatten().view(torch.uint8).numpy().data)
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0)
        _MAPS[mapped] = torch.frombuffer(mapped, dtype=torch.uint8, count=1).data_ptr()
        for parameter, offset in zip(parameters, offsets, strict=True):
            parameter.data = _tensor_in(mapped, offset, parameter.shape, parameter.dtype)
    process.keep_matrices_off_heap()
    process.release_heap()


def joined(matrices: Sequence[Tensor]) -> Tensor:
    """``torch.cat(matrices)``, which needs no copy if they follow each other in a file."""
    first, end = matrices[0], matrices[0].data_ptr()
    for matrix in matrices:
        is_next = matrix.data_ptr() == end and matrix.is_contiguous()
        if not (is_next and (matrix.dtype, matrix.shape[1:]) == (first.dtype, first.shape[1:])):
            return torch.cat(list(matrices))
        end += matrix.nbytes
    for mapped, address in list(_MAPS.items()):
        if address <= first.data_ptr() and end <= address + len(mapped):
            shape = torch.Size([sum(map(len, matrices)), *first.shape[1:]])
            return _tensor_in(mapped, first.data_ptr() - address, shape, first.dtype)
    return torch.cat(list(matrices))


def page_out() -> None:
    """Tell the system that the weights which have been read are not needed soon."""
    if hasattr(mmap, "MADV_DONTNEED"):
        for mapped in list(_MAPS):
            mapped.madvise(mmap.MADV_DONTNEED)


def _tensor_in(mapped: mmap.mmap, offset: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(mapped, dtype=dtype, count=shape.numel(), offset=offset).view(shape)
