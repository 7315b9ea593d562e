"""Writes files and folders atomically."""

import contextlib
import io
import os
import secrets
import shutil
from collections.abc import Collection, Mapping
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


def write(path: Path, content: bytes | io.BytesIO | Path) -> None:
    """Replace the file atomically, with bytes or another file's. On failure it is left as it was."""
    check_writable(path)
    destination = Path(os.path.realpath(path))
    scratch = destination.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        # Windows syncs only a file that is open for writing, and renames only one that is closed.
        with scratch.open("wb") as file:
            if isinstance(content, Path):
                with content.open("rb") as source:
                    shutil.copyfileobj(source, file)
            else:
                file.write(content if isinstance(content, bytes) else content.getvalue())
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


def check_replaceable(folder: Path, names: Collection[str], inputs: Collection[Path] = ()) -> None:
    """Raise unless the folder is new, or holds no other files than ``names``, and none of the ``inputs``."""
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"Cannot write the folder {folder}, as a file has that name.")
    for path in folder.rglob("*"):
        if path.is_symlink() or (not path.is_dir() and path.relative_to(folder).as_posix() not in names):
            raise ConfigError(
                f"{folder} holds {path.relative_to(folder)}, which would be lost. Choose another output."
            )
        if any(is_same_file(path, each) for each in inputs):
            raise ConfigError(f"{path} is an input, and would be overwritten. Choose another output.")


def write_folder(path: Path, files: Mapping[str, bytes]) -> None:
    """Replace the folder with one of these files. On failure it is left as it was."""
    check_replaceable(path, files)
    destination, token = Path(os.path.realpath(path)), secrets.token_hex(6)
    scratch, earlier = (destination.with_name(f".{token}.{use}") for use in ("partial", "earlier"))
    try:
        for name, content in files.items():
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            write(scratch / name, content)
        # A folder cannot be renamed onto one that holds files.
        if destination.exists():
            shutil.copymode(destination, scratch)
            destination.rename(earlier)
        scratch.rename(destination)
    finally:
        if earlier.exists() and not destination.exists():
            earlier.rename(destination)
        for leftover in (scratch, earlier):
            shutil.rmtree(leftover, ignore_errors=True)
