"""Picks the columns of a table that hold the samples. A ``ValueError`` says why it cannot."""

import statistics
from collections.abc import Sequence

from .chats import Chat
from .folders import evenly_spaced
from .tables import WORDS_IN_TEXT, Table, count_words

_WORDS_IN_LABEL = 5
# With this many rows for each distinct value, even a column of whole sentences holds labels.
_REPEATS_OF_LONG_LABEL = 4
_ROWS_SAMPLED = 1000
_NAMES_LISTED = 20


def pick_columns(table: Table, wanted: Sequence[str]) -> list[int]:
    """The positions of the wanted columns, or else that of the only one with conversations or text."""
    if wanted:
        return [_position(table, name) for name in wanted]
    rows = evenly_spaced(table.rows, _ROWS_SAMPLED)
    columns = {index: [row[index] for row in rows if row[index]] for index in range(len(table.names))}
    filled = [index for index, cells in columns.items() if cells]
    chats = [index for index in filled if sum(map(_has_roles, columns[index])) > len(rows) / 2]
    texts = chats or [index for index in filled if _is_text(columns[index])]
    if len(texts) > 1:
        raise ValueError(
            f"several columns hold text: {_listed(table, texts)}. Choose one with --column NAME, or give "
            "it twice for pairs"
        )
    if len(table.names) == 1 and filled and any(map(count_words, columns[0])) and not are_labels(columns[0]):
        return [0]
    if chats or (texts and (len(table.names) == 1 or _is_main_text(columns[texts[0]], len(rows)))):
        return texts
    raise ValueError(
        f"no column looks like text, only like ids, numbers or labels: {_listed(table, list(columns))}. "
        "Choose one with --column NAME"
    )


def are_labels(cells: Sequence[str]) -> bool:
    """Whether the cells repeat a few short values."""
    cells = evenly_spaced(cells, _ROWS_SAMPLED)
    return len(set(cells)) <= len(cells) / 2 and statistics.fmean(map(_words, cells)) <= _WORDS_IN_LABEL


def _position(table: Table, name: str) -> int:
    """An exact name comes first, then one in another case, then a column's number."""
    exact = [index for index, each in enumerate(table.names) if each == name]
    found = exact or [index for index, each in enumerate(table.names) if each.casefold() == name.casefold()]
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


def _has_roles(cell: str) -> bool:
    return isinstance(cell, Chat) and cell.has_roles


def _is_text(cells: list[str]) -> bool:
    return statistics.fmean(map(_words, cells)) >= WORDS_IN_TEXT and not are_labels(cells)


def _is_main_text(cells: list[str], rows: int) -> bool:
    """Whether this is more than a note on a few rows, or the names of a few classes."""
    return len(set(cells)) * _REPEATS_OF_LONG_LABEL > rows


def _words(cell: str) -> float:
    """A cell's word count. For a list it is the mean per item, so that tags do not count as text."""
    if isinstance(cell, Chat) and not cell.has_roles:
        return statistics.fmean(count_words(message["content"]) for message in cell.messages)
    return count_words(cell)


def _listed(table: Table, positions: Sequence[int]) -> str:
    """A column without a name goes by its number."""
    names = [repr(table.names[index]) if table.names[index] else str(index + 1) for index in positions]
    return ", ".join(names[:_NAMES_LISTED]) + (", ..." if len(names) > _NAMES_LISTED else "")
