"""Merges reasons that differ only in their figures or in the ops that they name."""

from collections.abc import Sequence

from ..passes.reasons import Reason
from .braces import family, op_of


class _Span(tuple[float, ...]):
    """Several figures, which print as their range."""

    def __format__(self, spec: str) -> str:
        return " to ".join(dict.fromkeys(format(end, spec) for end in (min(self), max(self))))


def group_key(reason: Reason) -> tuple[str, str]:
    """A key that is equal for reasons that can be merged."""
    return reason.template, op_of(reason.op)


def merged(reasons: Sequence[Reason]) -> str:
    """One text for several reasons with the same key. Figures become ranges, and names get a ``*``."""
    spans = map(_Span, zip(*(reason.figures for reason in reasons), strict=True))
    names = {reason.op for reason in reasons}
    names = names if len(names) == 1 else set(map(family, names))
    return reasons[0].template.format(
        *spans, op=names.pop() if len(names) == 1 else f"some {op_of(reasons[0].op)}"
    )
