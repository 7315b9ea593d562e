"""Picks the columns of a table that hold the samples. A ``ValueError`` says why it cannot."""

import re
import statistics
from collections.abc import Sequence

from .folders import evenly_spaced
from .tables import Table

# Thai, Lao, Khmer, Japanese and Chinese have no spaces, so two characters count as a word.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]{1,2}")
_WORDS_IN_TEXT = 3
_WORDS_IN_LABEL = 5
_ROWS_JUDGED = 1000
_NAMES_LISTED = 20


def pick_columns(table: Table, wanted: Sequence[str]) -> list[int]:
    """The positions of the wanted columns, or else that of the only one with text."""
    if wanted:
        return [_position(table, name) for name in wanted]
    rows = evenly_spaced(table.rows, _ROWS_JUDGED)
    columns = {index: [row[index] for row in rows if row[index]] for index in range(len(table.names))}
    filled = [index for index, cells in columns.items() if cells]
    texts = [index for index in filled if _is_text(columns[index])]
    if len(texts) == 1:
        return texts
    if texts:
        raise ValueError(
            f"several columns hold text: {_listed(table, texts)}. Choose one with --column NAME, or give "
            "it twice for pairs"
        )
    if len(table.names) == 1 and any(map(_count_words, columns[0])):
        return [0]
    raise ValueError(
        f"no column looks like text, only like ids, numbers or labels: {_listed(table, list(columns))}. "
        "Choose one with --column NAME"
    )


def _position(table: Table, name: str) -> int:
    """An exact name comes first, then one in another case, then a column's number."""
    found = [index for index, each in enumerate(table.names) if each == name]
    if not found:
        found = [index for index, each in enumerate(table.names) if each.casefold() == name.casefold()]
    if len(found) > 1:
        numbers = " or ".join(str(index + 1) for index in found)
        raise ValueError(f"several columns are named {name!r}. Give --column a number instead: {numbers}")
    if found:
        return found[0]
    if name.isdecimal() and 1 <= int(name) <= len(table.names):
        return int(name) - 1
    raise ValueError(
        f"it has no column {name!r}. Give --column one of {_listed(table, range(len(table.names)))}"
    )


def _is_text(cells: list[str]) -> bool:
    words = statistics.fmean(map(_count_words, cells))
    is_label = words <= _WORDS_IN_LABEL and len(set(cells)) <= len(cells) / 2
    return words >= _WORDS_IN_TEXT and not is_label


def _count_words(cell: str) -> int:
    rest, unspaced = _UNSPACED.subn(" ", cell)
    return unspaced + sum(any(map(str.isalpha, word)) for word in rest.split())


def _listed(table: Table, positions: Sequence[int]) -> str:
    """A column without a name goes by its number."""
    names = [repr(table.names[index]) if table.names[index] else str(index + 1) for index in positions]
    return ", ".join(names[:_NAMES_LISTED]) + (", ..." if len(names) > _NAMES_LISTED else "")
