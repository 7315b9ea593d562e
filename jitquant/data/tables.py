"""Parses CSV, TSV and JSON Lines into rows. A ``ValueError`` says what is wrong, and on which line."""

import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

_DELIMITERS = "\t,;|"
# How many rows decide the delimiter, and may come before the header.
_HEAD = 200


@dataclass(frozen=True)
class Table:
    """Each row has a cell for each name. A missing cell is blank."""

    names: list[str]
    rows: list[list[str]]


class _Row(NamedTuple):
    line: int
    cells: list[str]


def parse_delimited(lines: list[str], delimiter: str) -> Table:
    """The table below any titles. ``delimiter`` holds unless another one fits the lines better."""
    # The default refuses a cell of 128 kB, and a cell may hold a document.
    csv.field_size_limit(2**31 - 1)
    delimiter = max(delimiter + _DELIMITERS, key=lambda each: _fit(lines, each))
    rows = _tab_separated(lines) if delimiter == "\t" else list(_rows(lines, delimiter))
    if not rows:
        return Table([], [])
    rows = rows[_count_titles(rows) :]
    names = rows[0].cells
    for row in rows:
        if any(row.cells[len(names) :]):
            raise ValueError(
                f"line {row.line} has {len(row.cells)} cells, but line {rows[0].line} has {len(names)}. "
                f"Put quotes around text that holds {delimiter!r}, or give plain lines in a .txt file"
            )
    cells = [(row.cells + [""] * len(names))[: len(names)] for row in rows]
    if _is_header(names):
        return Table(names, cells[1:])
    return Table([""] * len(names), cells)


def _rows(lines: list[str], delimiter: str, quotes: bool = True, strict: bool = True) -> Iterator[_Row]:
    """The rows that are not blank."""
    quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=strict, skipinitialspace=True)
    line = 1
    try:
        for stored in reader:
            cells = [cell.strip() for cell in stored]
            if any(cells):
                yield _Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"the quotes in the row on line {line} do not pair up ({error}). Put quotes around the "
            "whole cell, and double those inside it"
        ) from error


def _fit(lines: list[str], delimiter: str) -> int:
    """How well a delimiter fits. Prose is full of commas, but not of equally many on each line."""
    return max(0, _regularity(list(itertools.islice(_rows(lines, delimiter, strict=False), _HEAD))))


def _regularity(rows: Sequence[_Row]) -> int:
    """The rows that have the commonest number of cells, of two or more, less all the other rows."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return 2 * max(widths.values(), default=0) - len(rows)


def _tab_separated(lines: list[str]) -> list[_Row]:
    """Spreadsheets quote cells, while in data sets such as GLUE a quote is a character like any other."""
    literal = list(_rows(lines, "\t", quotes=False))
    try:
        quoted = list(_rows(lines, "\t"))
    except ValueError:
        return literal
    # Two stray quotes may pair up, but then they swallow the cells and rows between them.
    return max(quoted, literal, key=_regularity)


def _count_titles(rows: list[_Row]) -> int:
    """A title is narrower than the table, or fills only its first cell."""
    width = Counter(len(row.cells) for row in rows[:_HEAD]).most_common(1)[0][0]
    for index, row in enumerate(rows[:_HEAD]):
        if len(row.cells) >= width and any(row.cells[1:] or row.cells):
            return index
    return 0


def _is_header(cells: list[str]) -> bool:
    """Names are not numbers, and not sentences."""
    return not any(re.fullmatch(r"[-+]?\d+([.,]\d+)?", cell) or len(cell.split()) > 4 for cell in cells)


def parse_json_lines(lines: list[str]) -> Table:
    """A column for each key that ever holds a string. Nested keys are joined, as in ``translation.en``."""
    records = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            records.append(dict(_strings(record if isinstance(record, dict) else {"text": record})))
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise ValueError(
                f"line {number} is not JSON ({cause}). Write one whole object on each line"
            ) from error
    names = list(dict.fromkeys(name for record in records for name in record))
    return Table(names, [[record.get(name, "") for name in names] for record in records])


def _strings(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _strings(value, f"{prefix}{key}.")
        elif isinstance(value, str):
            yield prefix + key, value.strip()
