"""Parses CSV, TSV and JSON Lines into rows. A ``ValueError`` says what is wrong, and on which line."""

import csv
import itertools
import json
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

_DELIMITERS = "\t,;|"
# How many rows decide the delimiter, and may come before the header.
_HEAD = 200
_MOST_CELLS = 100_000_000
_WORDS_IN_NAME = 4
_NUMERIC = re.compile(r"[-+]?\d[-\d.,:/ ]*")


@dataclass(frozen=True)
class Table:
    """Each row has a cell for each name. A missing cell is blank."""

    names: list[str]
    rows: list[list[str]]


class _Row(NamedTuple):
    line: int
    cells: list[str]


def parse_delimited(lines: list[str], delimiter: str, wanted: Sequence[str]) -> Table:
    """The table below any titles.

    ``delimiter`` holds unless another one fits better. A row with a ``wanted`` name is the header.
    """
    # The default refuses a cell of 128 kB, and a cell may hold a document.
    csv.field_size_limit(2**31 - 1)
    if declared := re.fullmatch(r"sep=([\t,;|])\s*", lines[0]):
        # Excel's way to name the delimiter. A blank in its place keeps the numbers of the lines.
        delimiter, lines = declared[1], ["", *lines[1:]]
    else:
        delimiter = _find_delimiter(lines, delimiter)
    rows = _tab_separated(lines) if delimiter == "\t" else list(_rows(lines, delimiter))
    if not rows:
        return Table([], [])
    start, has_header = _find_start([row.cells for row in rows[:_HEAD]], wanted)
    first, width = rows[start], len(rows[start].cells)
    for row in rows[start:]:
        if any(row.cells[width:]):
            raise ValueError(
                f"line {row.line} has {len(row.cells)} cells, but line {first.line} has {width}. "
                f"Put quotes around text that holds {delimiter!r}, or give plain lines in a .txt file"
            )
    cells = [(row.cells + [""] * width)[:width] for row in rows[start:]]
    return Table(cells[0], cells[1:]) if has_header else Table([""] * width, cells)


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


def _find_delimiter(lines: list[str], usual: str) -> str:
    """The one that fits best. Prose is full of commas, but not of equally many on each line."""
    heads = {
        each: list(itertools.islice(_rows(lines, each, strict=False), _HEAD)) for each in usual + _DELIMITERS
    }
    best = max(heads, key=lambda each: _regularity(heads[each]))
    if _regularity(heads[best]) > 0:
        return best
    if any(len(rows[0].cells) > 1 for rows in heads.values() if rows):
        return usual
    # A single column was saved with a delimiter that splits none of its rows.
    whole = (each for each, rows in heads.items() if all(len(row.cells) == 1 for row in rows))
    return next(whole, usual)


def _regularity(rows: Sequence[_Row]) -> int:
    """The rows that have the commonest number of cells, of two or more, less all the other rows."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return 2 * max(widths.values(), default=0) - len(rows)


def _tab_separated(lines: list[str]) -> list[_Row]:
    """Spreadsheets quote cells and double the quotes in them. In GLUE, a quote is a plain character."""
    literal = list(_rows(lines, "\t", quotes=False))
    try:
        quoted = list(_rows(lines, "\t"))
    except ValueError:
        return literal
    if any('""' in line for line in lines):
        return quoted
    # Two stray quotes may pair up, but then they swallow the cells and rows between them.
    return max(quoted, literal, key=_regularity)


def _find_start(rows: list[list[str]], wanted: Sequence[str]) -> tuple[int, bool]:
    """The row where the table starts, and whether that is a header."""
    names = {name.casefold() for name in wanted if not name.isdecimal()}
    width = statistics.mode(map(_filled_width, rows))
    # A title is narrower than the table.
    wide = [index for index, row in enumerate(rows) if _filled_width(row) >= width]
    for index in wide[:2]:
        if names.intersection(cell.casefold() for cell in rows[index]):
            return index, True
    first, second, third = [*rows[wide[0] :], [], []][:3]
    # A row that names groups of columns has gaps, which the header below it fills.
    if any(name and not group for group, name in zip(first[1:], second[1:], strict=False)):
        if all(second) and _is_header(second, third):
            return wide[0] + 1, True
    return wide[0], _is_header(first, second)


def _filled_width(cells: list[str]) -> int:
    return max(index for index, cell in enumerate(cells, 1) if cell)


def _is_header(cells: list[str], below: list[str]) -> bool:
    """Names are not numbers or dates. Unless they stand above such, they are not sentences either."""
    if any(map(_NUMERIC.fullmatch, cells)):
        return False
    return any(map(_NUMERIC.fullmatch, below)) or all(len(cell.split()) <= _WORDS_IN_NAME for cell in cells)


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
    if len(names) * len(records) > _MOST_CELLS:
        raise ValueError(
            f"its {len(records):,} lines and {len(names):,} keys make more than {_MOST_CELLS:,} cells. "
            "Give a part; 1,000 samples are plenty"
        )
    return Table(names, [[record.get(name, "") for name in names] for record in records])


def _strings(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _strings(value, f"{prefix}{key}.")
        elif isinstance(value, str):
            # Text that was cut short may end in half an emoji, which tokenizers refuse.
            yield prefix + key, value.strip().encode(errors="replace").decode()
