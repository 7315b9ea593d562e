"""Parses CSV and TSV into rows. A ``ValueError`` says what is wrong, and on which line."""

import csv
import itertools
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

_DELIMITERS = "\t,;|"
# The delimiter for a single column. Files that contain NUL are refused earlier.
_NO_DELIMITER = "\0"
# How many rows decide the delimiter, and may come before the header.
_HEAD = 200
_MAX_TITLES = 4
_WORDS_IN_NAME = 4
WORDS_IN_TEXT = 3
_CHARACTERS_SAMPLED = 2000
_NUMERIC = re.compile(r"[-+]?\d[-\d.,:/ ]*")
# Thai, Lao, Khmer, Japanese and Chinese have no spaces, so two characters count as a word.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]{1,2}")
_NAME_OF_TEXT = re.compile(
    r"(\w+_)?(text|sentence|review|prompt|question|query|passage|comment|content|message|input)s?\d?( text)?",
    re.IGNORECASE,
)
# The bars in a chat template's markers, as in <|user|>, are not delimiters.
_MARKER = re.compile(r"<\|[\w ]+\|>")


class Table(NamedTuple):
    """Each row has a cell for each name. A missing cell is blank."""

    names: list[str]
    rows: list[list[str]]


class _Row(NamedTuple):
    line: int
    cells: list[str]


def count_words(cell: str) -> int:
    """How many words the start of a cell has."""
    rest, unspaced = _UNSPACED.subn(" ", cell[:_CHARACTERS_SAMPLED])
    return unspaced + sum(any(map(str.isalpha, word)) for word in rest.split())


def parse_delimited(lines: list[str], delimiter: str, wanted: Sequence[str]) -> Table:
    """The table below any titles.

    ``delimiter`` is used unless another one fits better. A row with a ``wanted`` name is the header.
    """
    # The default refuses a cell of 128 kB, and a cell may hold a document.
    csv.field_size_limit(2**31 - 1)
    if declared := re.fullmatch(r"sep=([\t,;|])\s*", lines[0]):
        # Excel's way to name the delimiter. A blank in its place keeps the numbers of the lines.
        delimiter, lines = declared[1], ["", *lines[1:]]
    else:
        delimiter = _find_delimiter(lines, delimiter, wanted)
    rows = _tab_separated(lines) if delimiter == "\t" else list(_rows(lines, delimiter))
    if not rows:
        return Table([], [])
    if statistics.mode(_filled_width(row.cells) for row in rows[:_HEAD]) == 1:
        if (header := _single_column_header(rows[:_HEAD], lines, wanted)) is not None:
            rows, wanted = rows[header:], rows[header].cells[:1]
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


def _rows(lines: Iterable[str], delimiter: str, quotes: bool = True, strict: bool = True) -> Iterator[_Row]:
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


def _find_delimiter(lines: list[str], usual: str, wanted: Sequence[str]) -> str:
    """The delimiter that fits best. Prose is full of commas, but seldom has equally many on each line."""
    heads = {
        each: list(itertools.islice(_rows(map(_unmarked, lines), each, strict=False), _HEAD))
        for each in usual + _DELIMITERS
    }
    best = max(heads, key=lambda each: _regularity(heads[each]))
    if _regularity(heads[best]) > 0:
        is_table = _is_table(heads[best], lines, best, best == usual, wanted)
        return best if is_table else _NO_DELIMITER
    for each, rows in heads.items():
        # A header with several names means a table, whose irregular rows are reported later.
        top = [row for row in rows[: _MAX_TITLES + 1] if _filled_width(row.cells) > 1]
        has_header = top[:1] == rows[:1] != [] and _is_header(top[0].cells, [])
        if any(_is_text_header(row.cells) for row in top) or (
            has_header and not _is_prose(top[:1], lines, each)
        ):
            return each
    # A single column may have been saved with empty cells after it.
    padded = (
        each
        for each, rows in heads.items()
        if all(row.cells[1:] and _filled_width(row.cells) == 1 for row in rows)
    )
    return next(padded, _NO_DELIMITER)


def _unmarked(line: str) -> str:
    return _MARKER.sub("<>", line)


def _is_table(
    rows: list[_Row], lines: list[str], delimiter: str, is_usual: bool, wanted: Sequence[str]
) -> bool:
    """Whether a delimiter that most rows have equally often separates cells, or is just punctuation."""
    width = statistics.mode(len(row.cells) for row in rows if len(row.cells) > 1)
    wide = [row for row in rows if len(row.cells) == width]
    above = [row.cells[0] for row in rows if row.line < wide[0].line]
    names = {name.casefold() for name in wanted}
    if above and above[-1].casefold() in names:
        return False
    if delimiter == "\t" or names - {"1"} or _has_structure(wide, lines, delimiter):
        return True
    if names or (above and _is_header(above[-1:], [])):
        # Above prose, a short line names the column. Above cells, it is a title.
        if _is_prose(wide, lines, delimiter) or _is_text_header(above[-1:]):
            return False
    if is_usual or not _is_prose(wide, lines, delimiter):
        return True
    raise ValueError(
        f"it has no header, so the {delimiter!r} on line {wide[0].line} may part cells or be part of the "
        "text. Add a header, or give plain lines in a .txt file"
    )


def _has_structure(rows: list[_Row], lines: list[str], delimiter: str) -> bool:
    """Whether the rows have quoted cells, a header that names text, or a column of numbers or of nothing."""
    columns = list(zip(*(row.cells for row in rows), strict=True))
    return (
        _is_text_header(rows[0].cells)
        or any(all(_NUMERIC.fullmatch(cell) or not cell for cell in cells[1:] or cells) for cells in columns)
        or all(
            re.search(f'[{delimiter}] *"|^".*"[{delimiter}]', lines[row.line - 1]) for row in rows[1:] or rows
        )
    )


def _is_text_header(cells: list[str]) -> bool:
    """Whether this is a header with a usual name for a column of text."""
    return any(map(_NAME_OF_TEXT.fullmatch, cells)) and _is_header(cells, [])


def _is_prose(rows: list[_Row], lines: list[str], delimiter: str) -> bool:
    """People write a space after a comma or a semicolon, and programs that write tables do not."""
    return all(f"{delimiter} " in lines[row.line - 1] for row in rows)


def _regularity(rows: Sequence[_Row]) -> int:
    """How many rows have the commonest width (two cells or more), minus the number of other rows."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return 2 * max(widths.values(), default=0) - len(rows)


def _tab_separated(lines: list[str]) -> list[_Row]:
    """Spreadsheets quote cells and double the quotes in them. In GLUE, a quote is a plain character."""
    unquoted = list(_rows(lines, "\t", quotes=False))
    try:
        quoted = list(_rows(lines, "\t"))
    except ValueError:
        return unquoted
    if any('""' in line for line in lines):
        return quoted
    # Two stray quotes may pair up, but then they swallow the cells and rows between them.
    return max(quoted, unquoted, key=_regularity)


def _single_column_header(rows: list[_Row], lines: list[str], wanted: Sequence[str]) -> int | None:
    """The header row of a single column below titles, which their width cannot tell from the data."""
    top = [row.cells[0] for row in rows[: min(_MAX_TITLES + 1, len(rows) - 1)]]
    names = {name.casefold() for name in wanted}
    if named := [at for at, cell in enumerate(top) if cell.casefold() in names]:
        return named[0]
    words = [count_words(row.cells[0]) for row in rows]
    # Where blank lines or comments come all through the file, they set nothing apart.
    gaps = [at for at in range(1, len(rows)) if _follows_gap(lines, rows[at])]
    if len(gaps) == 1 and (at := gaps[0]) < len(top) and _is_header([top[at]], []):
        is_word = top[at].isidentifier() and statistics.median(words) >= WORDS_IN_TEXT
        if is_word or words[at] < min(words[at + 1 :]):
            return at
    if named := [at for at, cell in enumerate(top) if _is_text_header([cell])]:
        return named[-1]
    if names or not top or top[0].isidentifier():
        return None
    lone = [at for at in range(1, len(top)) if top[at].isidentifier() and words[at] == 1]
    if lone and min(words[lone[0] + 1 :]) >= WORDS_IN_TEXT:
        raise ValueError(
            f"{top[lone[0]]!r} on line {rows[lone[0]].line} may be a sample, or a header below a title. Name "
            "the column with --column, or give --column 1 if it has no header"
        )
    return None


def _follows_gap(lines: list[str], row: _Row) -> bool:
    """Whether the line above is blank, or is the last of some comments."""
    above, own = lines[row.line - 2 : row.line]
    return not above.strip(_DELIMITERS + '" \n') or (above.startswith("# ") and not own.startswith("# "))


def _find_start(rows: list[list[str]], wanted: Sequence[str]) -> tuple[int, bool]:
    """The row where the table starts, and whether that is a header."""
    names = {name.casefold() for name in wanted if not name.isdecimal()}
    width = statistics.mode(map(_filled_width, rows))
    # A title is narrower than the table.
    wide = [index for index, row in enumerate(rows) if _filled_width(row) >= width]
    for index in wide[:2]:
        if names.intersection(cell.casefold() for cell in rows[index]):
            return index, True
    if len(wide) > 2 and width > 1 and not _is_text_header(rows[wide[0]]) and _is_text_header(rows[wide[1]]):
        return wide[1], True
    first, second, third = [*rows[wide[0] :], [], []][:3]
    # A row that names groups of columns has gaps, which the header below it fills.
    if any(name and not group for group, name in zip(first[1:], second[1:], strict=False)):
        if all(second) and _is_header(second, third):
            return wide[0] + 1, True
    return wide[0], _is_header(first, second)


def _filled_width(cells: list[str]) -> int:
    return max(index for index, cell in enumerate(cells, 1) if cell)


def _is_header(cells: list[str], below: list[str]) -> bool:
    """Whether the cells look like names: not numbers or dates, and short unless numbers are ``below``."""
    if any(map(_NUMERIC.fullmatch, cells)):
        return False
    return any(map(_NUMERIC.fullmatch, below)) or all(len(cell.split()) <= _WORDS_IN_NAME for cell in cells)
