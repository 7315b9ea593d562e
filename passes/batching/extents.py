"""Finds at run time how many of its first positions each sample needs: its extent."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..ir import Builder, Constant, Value
from ..ops.symbolic import BATCH
from .padding import Demand, Live, Padding, Term

# A mask hides a score if it lowers it by this much against another. Older models add -10,000. The score's
# weight is then exactly 0, unless the scores themselves differ by nearly as much.
_HIDING = 9000.0


def extents(build: Builder, padding: Padding, batch: Value, length: Value) -> Value:
    """A vector with each sample's extent, which lies between 1 and ``length``."""
    places = build.op("aten::arange.start", 1, build.op("aten::add.int", length, 1))
    most = build.op("aten::full", [batch], padding.least, dtype=torch.int64)
    for demand in padding.demands:
        most = build.op("aten::maximum", most, _extents(build, demand, places))
    return build.op("aten::clamp_max", most, length)


def _extents(build: Builder, demand: Demand, places: Value) -> Value:
    mask = demand.mask
    rows = build.inline(
        _as_rows, mask.value, len(mask.sizes), next(iter(mask.axes(BATCH)), None), demand.axis
    )
    if demand.live is Live.INDEXED:
        return build.inline(_after_largest, rows)
    if demand.live in (Live.NONZERO, Live.ZERO):
        live = build.inline(_nonzero if demand.live is Live.NONZERO else _zero, rows)
    else:
        *others, own = demand.terms
        scores = rows if own.fill is None else build.inline(_filled, rows, own.fill)
        live = build.inline(_weighed, scores, _margin(build, others), demand.live is Live.ATTENDED)
    return build.inline(_after_last, live, places, demand.spare)


def _margin(build: Builder, others: Iterable[Term]) -> Value:
    """How far the last mask must lower a score, given that the earlier ones may have moved it too."""
    margin = build.value(torch.tensor(_HIDING))
    for term in others:
        spread = (
            build.inline(_spread, term.mask.value)
            if term.fill is None
            else Constant(torch.tensor(abs(term.fill)))
        )
        margin = build.op("aten::add.Tensor", margin, spread)
    return margin


def _as_rows(mask: Tensor, rank: int, batch_axis: int | None, axis: int | None) -> Tensor:
    """The mask with three axes: the samples, all the others, and the positions. Any may have size 1."""
    mask = mask.view([1] * (rank + 2 - mask.dim()) + list(mask.size()))
    sources = [0 if batch_axis is None else batch_axis, 1 if axis is None else axis]
    return mask.detach().movedim(sources, [0, -1]).unsqueeze(1).flatten(1, -2)


def _nonzero(rows: Tensor) -> Tensor:
    return rows.to(torch.bool).any(1)


def _zero(rows: Tensor) -> Tensor:
    return rows.logical_not().any(1)


def _filled(rows: Tensor, fill: float) -> Tensor:
    return torch.where(rows.to(torch.bool), fill, 0.0)


def _spread(bias: Tensor) -> Tensor:
    return bias.detach().amax().float().clamp_min(0.0) - bias.detach().amin().float().clamp_max(0.0)


def _weighed(rows: Tensor, margin: Tensor, selects_if_boolean: bool) -> Tensor:
    """A row that hides all of its positions hides none, and neither does NaN."""
    if selects_if_boolean and rows.dtype == torch.bool:
        return rows.any(1)
    drop = rows.amax(2).amin(1, keepdim=True).float() - rows.amax(1).float()
    return (drop >= margin).logical_not()


def _after_last(live: Tensor, places: Tensor, spare: int) -> Tensor:
    return (live * places).amax(1) + spare


def _after_largest(indices: Tensor) -> Tensor:
    return indices.flatten(1).amax(1) + 1
