"""Releases what loading a model leaves in the process: OpenMP's threads, and freed heap."""

import ctypes
import os

import torch

_OMP_PAUSE_SOFT = 1
# A symbol is looked up in the libraries that torch links, so these are torch's OpenMP and its allocator.
_LINKED = ctypes.CDLL(torch._C.__file__) if os.name == "posix" else None


def release_threads() -> None:
    """End this thread's OpenMP team. The next parallel op starts another.

    Packing weights starts a team. After a fork, GNU's OpenMP waits for ever on members that were not copied.
    """
    if pause := getattr(_LINKED, "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


def release_threads_before_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=release_threads)


def release_heap() -> None:
    """Glibc keeps freed memory that lies between live blocks, as plain weights do once they are packed."""
    if trim := getattr(_LINKED, "malloc_trim", None):
        trim(0)
