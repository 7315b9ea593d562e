"""Where compiled code is kept: beside the package if installing built it, and otherwise in a cache."""

import os
from collections.abc import Callable
from pathlib import Path

import filelock

from .toolchain import PACKAGE


def place_of(name: str) -> Path:
    """The path that the binary of this name has, or will have once it is built."""
    if (PACKAGE / name).exists():
        return PACKAGE / name
    if cache := os.environ.get("JITQUANT_CACHE"):
        return Path(cache, name).absolute()
    return Path(
        os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser(), "jitquant", name
    ).absolute()


def obtain(name: str, build: Callable[[Path], None]) -> Path:
    """The path of a binary, which one process builds if it is missing while any others wait."""
    path = place_of(name)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{path}.lock"):
            if not path.exists():
                build(path)
    return path
