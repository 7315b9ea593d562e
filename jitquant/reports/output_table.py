"""The table of a comparison's outputs, as the text and the page both show it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ..metrics.outputs import EMBEDDINGS, LOGITS
from . import braces, text
from .output_figures import Output

# Fewer outputs than this are more likely to be separate heads than a cache.
_SHORTEST_RUN = 5
_NAME_WIDTH = 60
_ERRORS = ("largest_error", "reshaped", "kl")
_SCORES = ("sqnr", "agreement", "cosine", "worst_cosine", "top_agreement")


def folded(outputs: Sequence[Output]) -> list[Output]:
    """The outputs, with one row for each long run whose names differ only in their numbers."""
    runs = defaultdict(list)
    for output in outputs:
        runs[braces.family(output.name), output.kind, output.sqnr is None].append(output)
    shown = {output.name: output for output in outputs}
    for run in runs.values():
        if len(run) >= _SHORTEST_RUN:
            shown[run[0].name] = _worst_of(run)
            for output in run[1:]:
                del shown[output.name]
    return list(shown.values())


def columns(outputs: Sequence[Output]) -> dict[str, list[str]]:
    """The cells under each heading. The figures of a kind have a column only if an output has them."""
    rows = folded(outputs)
    always = {
        "output": [row.name for row in rows],
        "SQNR": [text.decibels(row.sqnr) for row in rows],
        "largest error": [_shown(row.largest_error, ".3g") for row in rows],
    }
    by_kind = {
        "agreement": [text.percent(_agreement(row)) for row in rows],
        "KL": [_shown(row.kl, ".2g") for row in rows],
        "cosine": [_shown(row.cosine, ".5f") for row in rows],
        "worst cosine": [_shown(row.worst_cosine, ".5f") for row in rows],
    }
    return always | {heading: cells for heading, cells in by_kind.items() if set(cells) - {"-"}}


def _agreement(output: Output) -> float | None:
    if output.kind == LOGITS:
        return output.top_agreement
    # Where an embedding has its greatest value means nothing.
    return None if output.kind == EMBEDDINGS else output.agreement


def _shown(figure: float | None, form: str) -> str:
    return "-" if figure is None else format(figure, form)


def _worst_of(run: Sequence[Output]) -> Output:
    worst: dict[str, Any] = {}
    for field in (*_ERRORS, *_SCORES):
        pick = max if field in _ERRORS else min
        worst[field] = pick((x for output in run if (x := getattr(output, field)) is not None), default=None)
    pattern, *others = braces.patterns([output.name for output in run], _NAME_WIDTH)
    name = braces.family(run[0].name) if others else pattern
    return Output(f"{name} (worst of {len(run)})", kind=run[0].kind, **worst)
