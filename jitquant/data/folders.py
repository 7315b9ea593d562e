"""Finds the files that a folder of samples holds."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from ..passes.errors import CalibrationError, ConfigError
from ..passes.notices import notify
from .images import missing_plugin

HIDDEN = (".", "__MACOSX")
# Labels, notes, scripts and models often lie beside samples, and are skipped without a warning.
_COMPANIONS = frozenset(
    ".txt .md .rst .html .csv .tsv .json .jsonl .xml .yaml .yml .toml .ini .db .log .cache .xmp .aae .lab "
    ".textgrid .py .sh .ipynb .pt .ptl .pt2 .onnx".split()
)

Item = TypeVar("Item")


def find_files(path: Path, suffixes: Collection[str], kind: str, limit: int | None = None) -> list[Path]:
    """The files with these suffixes, in order, and at most ``limit``. ``kind`` names them in messages."""
    files = files_at(path)
    if wanted := readable(path, files, suffixes):
        return list(evenly_spaced(wanted, limit))
    remedy = f"The model takes {kind}: give a {', '.join(sorted(suffixes))} file, or a folder of those."
    if not path.is_dir():
        raise CalibrationError(f"{path} is not a kind of file that {kind} can be read from. {remedy}")
    if not files:
        raise CalibrationError(f"{path} holds no {kind}: it has no visible files. {remedy}")
    raise CalibrationError(
        f"{path} holds no {kind} that can be read, only files such as {files[0].name}. {remedy}"
    )


def readable(path: Path, files: Sequence[Path], suffixes: Collection[str]) -> list[Path]:
    """The files that have these suffixes. A warning counts the others at ``path`` that may be samples."""
    present = sorted({file.suffix.lower() for file in files}.intersection(suffixes))
    remedies = {suffix: remedy for suffix in present if (remedy := missing_plugin(suffix))}
    kept = set(present).difference(remedies)
    if remedies and not kept:
        raise CalibrationError(f"{path} has no image that can be read. {' '.join(remedies.values())}")
    others = [file for file in files if file.suffix.lower() not in kept and not _is_companion(file)]
    if kept and others:
        counts = Counter(file.suffix.lower() or "with no suffix" for file in others).most_common(4)
        kinds = ", ".join(f"{count} {suffix}" for suffix, count in counts)
        remedy = " ".join(remedies.values()) or "If they are samples, convert them to a format that is read."
        notify(
            f"{len(others)} file(s) in {path} are passed over ({kinds}), such as {others[0].name}. {remedy}"
        )
    return [file for file in files if file.suffix.lower() in kept]


def _is_companion(file: Path) -> bool:
    return file.suffix.lower() in _COMPANIONS or file.name.upper() in ("README", "LICENSE")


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


def evenly_spaced(items: Sequence[Item], limit: int | None) -> Sequence[Item]:
    """At most ``limit`` items from all over the sequence, as samples are often sorted by class."""
    check_limit(limit)
    if limit is None or limit >= len(items):
        return items
    return [items[index * len(items) // limit] for index in range(limit)]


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
