"""Numbers and tables, for people and for JSON."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import is_dataclass
from typing import Any

JSON_FORMAT = 1

# JSON has no infinity, which is the SQNR of an exact result.
_MAX_DECIBELS = 200.0
_MAX_REPEATS = 4


def as_json(content: Any) -> dict[str, Any]:
    """For a dict, or for a dataclass, whose private fields are left out."""
    return {"format": JSON_FORMAT, **_finite(content)}


def _finite(data: Any) -> Any:
    if is_dataclass(data):
        data = {name: value for name, value in vars(data).items() if not name.startswith("_")}
    if isinstance(data, dict):
        return {key: _finite(item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [_finite(item) for item in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data


def bounded(sqnr: float) -> float:
    return -_MAX_DECIBELS if math.isnan(sqnr) else max(-_MAX_DECIBELS, min(sqnr, _MAX_DECIBELS))


def decibels(sqnr: float | None) -> str:
    if sqnr is None:
        return "-"
    return "exact" if sqnr >= _MAX_DECIBELS else f"{sqnr:.1f} dB"


def percent(share: float | None, digits: int = 1) -> str:
    return "-" if share is None else f"{share:.{digits}%}"


def size(count: int) -> str:
    return f"{count / 1e6:.2f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def milliseconds(value: float) -> str:
    return f"{value:.{1 if value >= 10 else 3}f} ms"


def call(method: str, shapes: Iterable[Sequence[int]]) -> str:
    """A call's method and shapes, as in ``forward(1x64, 1x64)``. Many equal shapes are counted."""
    names = ["x".join(map(str, shape)) or "scalar" for shape in shapes]
    counts = Counter(names)
    arguments = []
    for name in names:
        if counts[name] <= _MAX_REPEATS:
            arguments.append(name)
        elif (counted := f"{counts[name]} of {name}") not in arguments:
            arguments.append(counted)
    return f"{method}({', '.join(arguments)})"


def printable(text: str) -> str:
    """The text with control characters escaped, as a model's names may hold any and a terminal obeys them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(header), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
