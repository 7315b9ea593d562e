"""Where compiled code is kept: beside the package if installing built it, and otherwise in a cache."""

import os
from collections.abc import Callable
from pathlib import Path

import filelock

from . import permissions
from .toolchain import PACKAGE


class UnsafeCache(RuntimeError):
    """Another user could put code of their own where a binary is cached."""

    remedy = "Make that path yours alone, as with chmod go-w, or set JITQUANT_CACHE to a private folder."


def path_of(name: str) -> Path:
    """The path that the binary of this name has, or will have once it is built."""
    if (PACKAGE / name).exists():
        return PACKAGE / name
    if cache := os.environ.get("JITQUANT_CACHE"):
        return Path(cache, name).absolute()
    return Path(
        os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser(), "jitquant", name
    ).absolute()


def obtain(name: str, build: Callable[[Path], None]) -> Path:
    """A binary that is safe to load. If it is missing, one process builds it while any others wait."""
    path = path_of(name)
    # Whoever can write to the package can change its Python too.
    if path.parent == PACKAGE:
        return path
    # This comes first, so that a file that appears after the check is not taken for a checked one.
    is_built = path.exists()
    _require_private(path)
    if not is_built:
        for folder in reversed(path.parents):
            if not folder.exists():
                folder.mkdir(mode=0o755, exist_ok=True)
        # Another user may have created one of the folders first, as they can in /tmp.
        _require_private(path)
        with filelock.FileLock(f"{path}.lock", mode=0o644):
            if not path.exists():
                build(path)
    return path


def _require_private(path: Path) -> None:
    if exposure := permissions.exposure(path):
        raise UnsafeCache(f"the cache folder {path.parent} is not safe to load code from: {exposure}")
