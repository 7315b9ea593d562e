"""Says once what several reasons say, if they differ only in their figures or in the ops that they name."""

import re
from collections.abc import Container, Sequence

from .braces import family

_FIGURE = re.compile(r"(?:under )?(-?[0-9]+(?:\.[0-9]+)?)(?:%| dB| times)")
_PIECE = re.compile(rf"{_FIGURE.pattern}|[^\s,;]+|.", re.DOTALL)


def op_of(name: str) -> str:
    """``linear`` for ``encode/layers.0:linear#1``."""
    return name.rpartition(":")[2].partition("#")[0].rpartition("/")[2]


def gist(reason: str, names: Container[str]) -> tuple[str, ...]:
    """What is equal for reasons that can be merged. ``names`` are those of the model's ops."""
    return tuple(_gist_of_piece(piece, names) for piece in _pieces(reason))


def merged(reasons: Sequence[str]) -> str:
    """One reason for several with the same gist. Figures become ranges, and names get a ``*``."""
    return "".join(map(_merged_piece, zip(*map(_pieces, reasons), strict=True)))


def _pieces(reason: str) -> list[str]:
    return [match[0] for match in _PIECE.finditer(reason)]


def _gist_of_piece(piece: str, names: Container[str]) -> str:
    # A piece that is left as it is holds no space, so it cannot be taken for either of these.
    if _FIGURE.fullmatch(piece):
        return "a figure"
    return f"a name of {op_of(piece)}" if piece in names else piece


def _merged_piece(pieces: Sequence[str]) -> str:
    if len(set(pieces)) == 1:
        return pieces[0]
    if figures := [figure for piece in pieces if (figure := _FIGURE.fullmatch(piece))]:
        figures.sort(key=lambda figure: (float(figure[1]), not figure[0].startswith("under")))
        return f"{figures[0][0]} to {figures[-1][0]}"
    families = set(map(family, pieces))
    return families.pop() if len(families) == 1 else f"some {op_of(pieces[0])}"
