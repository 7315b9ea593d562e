"""What calibration saw."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field

import torch

from ..bridge import types
from ..numerics import LEVELS, QParams


@dataclass(frozen=True)
class Run:
    """One op's calls. Shapes are the greatest size seen on each axis; a mixed dtype is None."""

    dtype: torch.dtype | None
    ranks: range
    shape: tuple[int, ...]
    input_shape: tuple[int, ...]
    input_is_broadcast: bool

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False)
class Observation:
    """One tensor's values. ``dtype`` is None if calibration never saw a float there."""

    observer: torch.jit.ScriptModule
    dtype: torch.dtype | None
    finite: bool

    @functools.cached_property
    def qparams(self) -> QParams:
        scale, zero_point = self.observer.calculate_qparams()
        top = getattr(self.observer, "quant_max", None) or LEVELS
        zero_point = int(zero_point)
        if types.dtype_of_code(getattr(self.observer, "dtype", -1)) in (torch.qint8, torch.int8):
            zero_point, top = zero_point + 128, LEVELS
        return QParams(float(scale), zero_point, top)


def operand_key(op: str, index: int) -> str:
    return f"{op}<{index}"


def result_key(op: str) -> str:
    return f"{op}>"


@dataclass
class Evidence:
    """``runs`` is keyed by op name, and ``observations`` by ``operand_key`` and ``result_key``."""

    calibrated: bool = False
    runs: dict[str, Run] = field(default_factory=dict)
    observations: dict[str, Observation] = field(default_factory=dict)

    def copy(self) -> Evidence:
        return Evidence(self.calibrated, dict(self.runs), dict(self.observations))

    def move_result(self, source: str, destination: str) -> None:
        """Note that ``destination`` now computes what ``source`` did."""
        self.observations.pop(result_key(destination), None)
        if result_key(source) in self.observations:
            self.observations[result_key(destination)] = self.observations[result_key(source)]

    def lend(self, source: str, destination: str) -> None:
        """Take what was seen of ``source`` to hold for ``destination`` too."""
        if source in self.runs:
            self.runs[destination] = self.runs[source]
        self.move_result(source, destination)
        if (seen := self.observations.get(operand_key(source, 0))) is not None:
            self.observations[operand_key(destination, 0)] = seen
