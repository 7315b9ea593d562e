"""The scriptable modules that a prepared model calls to record what it sees.

Their buffers only ever grow, elementwise, so the order of samples does not matter.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from ..ir import types
from ..quant.ranges import ObservedRange
from ..quant.statistics import OpShapes
from .aggregates import Aggregates, recorded

MAX_RANK = 6

# A minimum is recorded as the maximum of this less the value.
_CEILING = 64


class Ledger(nn.Module):
    """The shape log. Each op has a row: bounds on dtype and ranks, then its result's and input's shapes.

    A shape is that of the calls of the highest rank. Past ``MAX_RANK`` its leading axes count as one.
    """

    rows: Tensor

    def __init__(self, ops: int) -> None:
        super().__init__()
        self.max_rank, self.ceiling = MAX_RANK, _CEILING
        self.register_buffer("rows", torch.zeros(ops, 6 + 2 * MAX_RANK, dtype=torch.int64))

    def forward(self, index: int, result: Tensor, operand: Tensor) -> None:
        if not (result.is_nested or operand.is_nested):
            dtype: int = result.dtype  # type: ignore[assignment]
            rank, is_broadcast = result.dim(), int(operand.size() != result.size())
            facts = [dtype, self.ceiling - dtype, rank, self.ceiling - rank, operand.dim(), is_broadcast]
            row = self.rows[index]
            for tensor, rank_column in [(result, 2), (operand, 4)]:
                highest = int(row[rank_column])
                if tensor.dim() > highest:
                    row[len(facts) : len(facts) + self.max_rank].zero_()
                facts += self._columns(list(tensor.size()) if tensor.dim() >= highest else [0])
            row.clamp_(min=torch.tensor(facts, device=row.device))

    def _columns(self, sizes: list[int]) -> list[int]:
        while len(sizes) > self.max_rank:
            sizes = [sizes[0] * sizes[1]] + sizes[2:]
        return sizes + [0] * (self.max_rank - len(sizes))


def read_shape_log(shape_log: torch.jit.ScriptModule) -> list[OpShapes | None]:
    return [_read_row(row) if any(row) else None for row in shape_log.rows.tolist()]


def _read_row(row: list[int]) -> OpShapes:
    code, low_code, rank, low_rank, input_rank, is_broadcast = row[:6]
    dtype = types.dtype_of_code(code) if code == _CEILING - low_code else None
    shape, input_shape = _shape(row[6 : 6 + MAX_RANK], rank), _shape(row[6 + MAX_RANK :], input_rank)
    ranks = range(_CEILING - low_rank, rank + 1)
    return OpShapes(dtype, ranks, shape, input_shape, bool(is_broadcast))


def _shape(columns: list[int], rank: int) -> tuple[int, ...]:
    return (columns[0], *[1] * (rank - MAX_RANK), *columns[1:])[:rank]


class Probe(nn.Module):
    """Shields an observer from tensors that it cannot take. ``seen`` is [dtype code, non-finite]."""

    seen: Tensor

    def __init__(self, observer: nn.Module) -> None:
        super().__init__()
        self.observer: Any = observer
        self.register_buffer("seen", torch.zeros(2, dtype=torch.int64))

    def forward(self, x: Tensor) -> None:
        if x.is_floating_point() and not x.is_nested and x.numel() > 0:
            values = x.detach().to(self.seen.device, torch.float32)
            finite = bool(values.sum().isfinite())
            if finite:
                self._observe(values)
            dtype: int = x.dtype  # type: ignore[assignment]
            self.seen.clamp_(min=torch.tensor([dtype, int(not finite)], device=values.device))

    def _observe(self, values: Tensor) -> None:
        self.observer(values)


class HistogramProbe(Probe):
    """Keeps the counts out of the observer's buffer while they cover so few rows that they leak the data."""

    def __init__(self, observer: nn.Module) -> None:
        super().__init__(observer)
        self.aggregates = Aggregates()

    def _observe(self, values: Tensor) -> None:
        if "observer.counts" in self.aggregates.tensors:
            self.observer.counts.add_(self.aggregates.tensors.pop("observer.counts").to(values.device))
        self.observer(values)
        while values.dim() > 2 and values.size(-1) == 1:
            values = values.squeeze(-1)
        self.aggregates.count(torch.atleast_1d(values), -1)
        self.hold_back()

    @torch.jit.export
    def hold_back(self) -> None:
        if not self.aggregates.is_pooled():
            self.aggregates.add("observer.counts", self.observer.counts.clone())
            self.observer.counts.zero_()


def probe_for(observer: nn.Module) -> Probe:
    is_histogram = {"counts", "exponent"} <= observer.state_dict().keys()
    return HistogramProbe(observer) if is_histogram else Probe(observer)


def read_probe(probe: torch.jit.ScriptModule) -> ObservedRange:
    code, non_finite = probe.seen.tolist()
    observer = probe.observer
    if hasattr(probe, "aggregates") and not probe.aggregates.is_pooled():
        observer = copy.deepcopy(observer)
        observer.counts = recorded(probe)["observer.counts"]
    return ObservedRange(observer, types.dtype_of_code(code) if code else None, not non_finite)
