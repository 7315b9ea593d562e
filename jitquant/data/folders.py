"""Finds the files that a folder of samples holds."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from ..passes.errors import CalibrationError, ConfigError

HIDDEN = (".", "__MACOSX")

Item = TypeVar("Item")


def find_files(path: Path, suffixes: Collection[str], kind: str, limit: int | None = None) -> list[Path]:
    """The files with these suffixes, in order, and at most ``limit``. ``kind`` names them in messages."""
    files = files_at(path)
    wanted = [file for file in files if file.suffix.lower() in suffixes]
    if wanted:
        return evenly_spaced(wanted, limit)
    remedy = f"The model takes {kind}: give a {', '.join(sorted(suffixes))} file, or a folder of those."
    if not path.is_dir():
        raise CalibrationError(f"{path} is not a kind of file that {kind} can be read from. {remedy}")
    if not files:
        raise CalibrationError(f"{path} holds no {kind}: it has no visible files. {remedy}")
    raise CalibrationError(
        f"{path} holds no {kind} that can be read, only files such as {files[0].name}. {remedy}"
    )


def files_at(path: Path) -> list[Path]:
    """The file itself, or those in a folder and its subfolders that are not hidden, in order."""
    try:
        if path.is_dir():
            return sorted(_visible_files(path))
        if path.is_file():
            return [path]
    except OSError as error:
        raise CalibrationError(
            f"{error.filename} cannot be searched ({error.strerror}). Check the path and its permissions."
        ) from error
    raise CalibrationError(f"There is no file or folder of samples at {path}. Check the path.")


def evenly_spaced(items: Sequence[Item], limit: int | None) -> list[Item]:
    """At most ``limit`` items from all over the sequence, as samples are often sorted by class."""
    check_limit(limit)
    count = min(len(items), limit or len(items))
    return [items[index * len(items) // count] for index in range(count)]


def check_limit(limit: int | None) -> None:
    if limit is not None and limit < 1:
        raise ConfigError(f"The limit on samples must be at least 1, not {limit}.")


def _visible_files(folder: Path) -> Iterator[Path]:
    for entry in folder.iterdir():
        if entry.name.startswith(HIDDEN):
            continue
        if entry.is_file():
            yield entry
        elif entry.is_dir() and not folder.resolve().is_relative_to(entry.resolve()):
            yield from _visible_files(entry)
