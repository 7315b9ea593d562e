"""Parses JSON records into a table. A ``ValueError`` says what is wrong, and on which line."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from . import chats
from .tables import Table

_MAX_CELLS = 100_000_000


def parse_json_lines(lines: list[str]) -> Table:
    records = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            records.append(_cells(json.loads(line)))
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise ValueError(
                f"line {number} is not JSON ({cause}). Write one whole object on each line"
            ) from error
    return _table(records)


def parse_json(lines: list[str]) -> Table:
    """A file that holds one list of records."""
    try:
        items = json.loads("".join(lines))
        if isinstance(items, list):
            is_one_chat = chats.from_messages(items) is not None
            return _table(list(map(_cells, [items] if is_one_chat else items)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(
            f"it is not JSON ({error}). If each line is an object, end its name in .jsonl"
        ) from error
    raise ValueError("it holds no list of samples. Write one such list, or a .jsonl file")


def with_chats(table: Table) -> Table:
    """The table, with a conversation for each cell that holds one as JSON."""
    return Table(table.names, [[_chat_in(cell) or cell for cell in row] for row in table.rows])


def _chat_in(cell: str) -> chats.Chat | None:
    if not cell.startswith("[{"):
        return None
    try:
        return chats.from_messages(json.loads(cell))
    except (ValueError, RecursionError):
        return None


def _table(records: list[dict[str, str]]) -> Table:
    """A column for each key that ever holds text."""
    names = list(dict.fromkeys(name for record in records for name in record))
    if len(names) * len(records) > _MAX_CELLS:
        raise ValueError(
            f"its {len(records):,} records and {len(names):,} keys make more than {_MAX_CELLS:,} cells. "
            "Give a part; 1,000 samples are plenty"
        )
    return Table(names, [[record.get(name, "") for name in names] for record in records])


def _cells(record: Any) -> dict[str, str]:
    fields = record if isinstance(record, dict) else {"text": record}
    return {name: text for name, text in _texts(fields.items()) if text and not text.isspace()}


def _texts(fields: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, str]]:
    """Nested keys are joined, as in ``translation.en``. A list is one conversation."""
    for name, value in fields:
        if isinstance(value, str):
            yield name, chats.encodable(value)
        elif isinstance(value, dict):
            yield from _texts((f"{name}.{key}", part) for key, part in value.items())
        elif isinstance(value, list):
            if chat := chats.from_messages(value):
                yield name, chat
                continue
            turns = defaultdict(list)
            for key, text in _texts((name, item) for item in value):
                turns[key].append(text)
            yield from ((key, _joined(texts)) for key, texts in turns.items())


def _joined(texts: list[str]) -> chats.Chat:
    if all(isinstance(text, chats.Chat) for text in texts):
        # A list of exchanges, such as pairs of a question and its answer.
        texts = [message["content"] for text in texts for message in getattr(text, "messages", ())]
    return chats.from_turns(texts)
