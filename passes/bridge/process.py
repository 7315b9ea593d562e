"""Manages what models leave in the process: OpenMP's threads, and freed heap."""

import ctypes
import gc
import os

import torch

_OMP_PAUSE_SOFT = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# A symbol is looked up in the libraries that torch links, so these are torch's OpenMP and its allocator.
_LINKED = ctypes.CDLL(torch._C.__file__) if os.name == "posix" else None
_reuses_heap = False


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


def release_garbage() -> None:
    """A module's Python wrapper refers to itself, so only the collector frees its weights."""
    gc.collect()
    release_heap()


def reuse_heap() -> None:
    """Have glibc keep up to 1 GiB of freed tensors, whose pages would otherwise be faulted in again."""
    global _reuses_heap
    if mallopt := getattr(_LINKED, "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2**27)
        mallopt(_M_TRIM_THRESHOLD, 2**30)
        _reuses_heap = True


def keep_matrices_off_heap() -> None:
    """Limit ``reuse_heap``. Small tensors split each freed matrix, so the heap would grow by one a layer."""
    if _reuses_heap and _LINKED:
        _LINKED.mallopt(_M_MMAP_THRESHOLD, 2**23)
