"""Reads samples of text: the lines of a file, or columns of a table."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..passes.errors import CalibrationError
from ..passes.notices import notify
from ..runtime.extras import require
from .columns import are_labels, pick_columns
from .folders import evenly_spaced
from .records import parse_json, parse_json_lines, with_chats
from .tables import parse_delimited

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_JSON = {".jsonl": parse_json_lines, ".ndjson": parse_json_lines, ".json": parse_json}
# Most of these would fail as bytes that are not text, but an .rtf file would read as lines.
_OTHER_FORMATS = ".parquet .arrow .xlsx .xls .ods .docx .rtf .pdf .zip .gz .npy .npz .pt".split()
_MAX_BYTES = 256_000_000
_MIN_LABELS = 4
_REMEDY = "Give a .txt file with a sample on each line, or a .csv, .tsv or .jsonl file"


def read_texts(path: Path, columns: Sequence[str] = (), limit: int | None = None) -> list[tuple[str, ...]]:
    """A tuple for each line or row that is not blank: at most ``limit``, evenly spaced.

    It has a string for each of ``columns``. Without any, it has the line, or the only column of text.
    A conversation is a ``Chat``.
    """
    with _reading(path):
        samples = _samples(_lines(path), path.suffix.lower(), columns)
    # The user chose these lines or columns, so only warn. In a pair, one of the two may well be a label.
    if all(map(are_labels, zip(*samples, strict=True))) and len(samples) >= _MIN_LABELS:
        notify(
            f"The samples in {path} look like labels, such as {samples[0][0]!r}. Give the model's real input."
        )
    return list(evenly_spaced(samples, limit))


def read_text(path: Path) -> str:
    """The whole file, as one text."""
    with _reading(path):
        return "".join(_lines(path)).strip()


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CalibrationError(
            f"{path} cannot be opened ({error.strerror}). Check the path and its permissions."
        ) from error
    except UnicodeDecodeError as error:
        raise CalibrationError(
            f"{path} is cut short or damaged: it is {error.encoding} text only up to byte {error.start}. "
            "Copy it again, or save it as UTF-8."
        ) from error
    except ValueError as error:
        raise CalibrationError(f"{path} cannot be used: {error}.") from error


def _lines(path: Path) -> list[str]:
    if path.is_dir():
        raise ValueError(f"it is a folder, but the model takes text. {_REMEDY}")
    if path.suffix.lower() in _OTHER_FORMATS:
        raise ValueError(f"text is not read from {path.suffix.lower()} files. {_REMEDY}")
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"it is larger than {_MAX_BYTES // 10**6} MB. Give a part; 1,000 samples are plenty")
    data = path.read_bytes()
    chardet = require("chardet", "hf")
    encoding = chardet.detect(data, max_bytes=_MAX_BYTES, prefer_superset=True)["encoding"]
    if encoding is None:
        raise ValueError(f"it holds binary data, not text. {_REMEDY}")
    # Unlike str.splitlines, this does not end a line at a form feed or at U+2028.
    return io.StringIO(data.decode(encoding), newline=None).readlines()


def _samples(lines: list[str], suffix: str, columns: Sequence[str]) -> list[tuple[str, ...]]:
    if not any(line.strip() for line in lines):
        raise ValueError("it is empty. Give at least one sample; 100 is typical")
    for number, line in enumerate(lines, 1):
        if "\0" in line:
            raise ValueError(f"line {number} holds a NUL character, so it may be damaged. Remove that line")
    if suffix in _DELIMITERS:
        table = with_chats(parse_delimited(lines, _DELIMITERS[suffix], columns))
    elif suffix in _JSON:
        table = _JSON[suffix](lines)
    elif columns:
        raise ValueError(
            "it is read as plain lines, which have no columns. Leave out --column, or end its name in "
            ".csv, .tsv or .jsonl"
        )
    else:
        return [(line.strip(),) for line in lines if line.strip()]
    if not table.rows:
        raise ValueError("it has no rows of samples. Give at least one below the header; 100 is typical")
    if not table.names:
        raise ValueError('no key holds text. Write lines like {"text": "..."}')
    positions = pick_columns(table, columns)
    picked = (tuple(row[position] for position in positions) for row in table.rows)
    samples = [sample for sample in picked if all(sample)]
    if not samples:
        raise ValueError(f"no row has text in {' and '.join(map(repr, columns))}. Choose another --column")
    return samples
