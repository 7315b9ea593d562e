"""Writes files atomically."""

import contextlib
import os
import secrets
import shutil
from pathlib import Path

from ..passes.errors import ConfigError


def check_writable(path: Path) -> None:
    """Fail before the work rather than after it."""
    if (path.exists() and not path.is_file()) or not Path(os.path.realpath(path)).parent.is_dir():
        raise ConfigError(f"Cannot write {path}. Give the name of a file in a folder that exists.")


def is_same_file(first: Path, second: Path) -> bool:
    """Whether two paths lead to one file, by links or by case. It need not exist yet."""
    if first.exists() and second.exists():
        return first.samefile(second)
    return os.path.realpath(first) == os.path.realpath(second)


def write(path: Path, content: bytes) -> None:
    """Replace the file atomically. On failure it is left as it was."""
    check_writable(path)
    destination = Path(os.path.realpath(path))
    scratch = destination.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        # Windows syncs only a file that is open for writing, and renames only one that is closed.
        with scratch.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if destination.exists():
            shutil.copymode(destination, scratch)
        scratch.replace(destination)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with contextlib.suppress(OSError):
            # Windows does not delete a read-only file.
            scratch.chmod(0o600)
            scratch.unlink()
