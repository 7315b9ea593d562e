"""The HTML report. This file works out what to show, and ``page.html`` lays it out."""

from __future__ import annotations

import json
import math
from typing import TYPE_CHECKING, NamedTuple

import jinja2

from ..metrics import thresholds
from . import output_table, text
from .per_layer import Range

if TYPE_CHECKING:
    from .comparison import Comparison

_FORMAT = 1
_CHARTED = 12
_DETAILED = 6


class _Banner(NamedTuple):
    tone: str
    headline: str
    advice: str


class _Bar(NamedTuple):
    """In percent of the plot."""

    x: float
    width: float
    height: float
    is_clipped: bool


def render(comparison: Comparison, title: str, min_sqnr: float | None) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__.rpartition(".")[0], "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for helper in (text.decibels, text.percent, text.size, text.milliseconds, bars, position, rule, recipe):
        environment.filters[helper.__name__] = helper
    worst = comparison.worst_layers()[:_CHARTED]
    return environment.get_template("page.html").render(
        format=_FORMAT,
        title=title,
        report=comparison,
        verdict=_verdict(comparison, min_sqnr),
        outputs=output_table.columns(comparison.outputs),
        charted=worst,
        detailed=worst[:_DETAILED],
        axis=10 * math.ceil(min(max([10, *(layer.own_sqnr for layer in worst)]), 80) / 10),
        measured={layer.name: layer for layer in comparison.layers},
    )


def _verdict(comparison: Comparison, min_sqnr: float | None) -> _Banner:
    sqnr = comparison.sqnr
    own_metric = "SQNR is a proxy, so check your own metric too."
    remedy = "Keep the worst layers below in float, set min_sqnr, or calibrate on more typical data."
    if sqnr is None:
        return _Banner("fair", "The model has no float outputs to score", "See their agreement below.")
    score = text.decibels(sqnr)
    if min_sqnr is not None and sqnr < min_sqnr:
        return _Banner("poor", f"Fails: {score}, below the {min_sqnr:g} dB asked for", remedy)
    if min_sqnr is not None:
        return _Banner("good", f"Passes: {score}, against the {min_sqnr:g} dB asked for", own_metric)
    if sqnr < thresholds.USABLE.sqnr:
        return _Banner("poor", f"Far from the float model: {score}", remedy)
    if sqnr < thresholds.CLOSE:
        return _Banner("fair", f"Noticeably different from the float model: {score}", own_metric)
    return _Banner("good", f"Close to the float model: {score}", own_metric)


def position(value: float, values: Range) -> float:
    low, high = values.span
    return round(100 * (value - low) / (high - low), 2)


def bars(values: Range) -> list[_Bar]:
    """Heights are logarithmic, as the rare values in the tails are the ones that get clipped."""
    width, tallest = 100 / len(values.counts), math.log1p(max(values.counts))
    low, high = (position(limit, values) for limit in values.limits)
    return [
        _Bar(
            round(index * width, 2),
            round(width, 2),
            round(100 * math.log1p(count) / tallest, 1),
            # The bin that touches a limit holds the values that sit exactly on it.
            not low - width < (index + 0.5) * width < high + width,
        )
        for index, count in enumerate(values.counts)
        if count
    ]


def rule(name: str) -> str:
    return f"jitquant.Rule(None, name={name!r})"


def recipe(name: str) -> str:
    return json.dumps({"use": None, "name": name}, ensure_ascii=False)
