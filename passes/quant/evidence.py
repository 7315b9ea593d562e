"""What calibration saw."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from . import observer_traits
from .qparams import LEVELS, Channels, QParams
from .rotation import Basis
from .statistics import Extent, Profile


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
    """One tensor's values. ``dtype`` is None if calibration never saw a float there.

    A pass that knows the range better than the observer gives it as ``limits``.
    """

    observer: torch.jit.ScriptModule
    dtype: torch.dtype | None
    finite: bool
    limits: tuple[float, float] | None = None

    def with_range(self, low: float, high: float) -> Observation:
        return replace(self, limits=(low, high))

    def with_own_range(self) -> Observation:
        return replace(self, limits=None)

    @functools.cached_property
    def qparams(self) -> QParams:
        if self.limits is not None:
            return QParams.covering(*self.limits)
        scale, zero_point = self.observer.calculate_qparams()
        top = getattr(self.observer, "quant_max", None) or LEVELS
        if observer_traits.is_signed(self.observer):
            zero_point, top = zero_point + 128, LEVELS
        if (axis := observer_traits.channel_axis(self.observer)) is None:
            return QParams(float(scale), int(zero_point), top)
        channels = Channels(axis, tuple(scale.tolist()), tuple(zero_point.tolist()))
        return QParams(float(scale.max()), int(zero_point[scale.argmax()]), top, channels=channels)


@dataclass(frozen=True)
class Members:
    """The ops that a composite op stands for, and their multiply-adds in one call."""

    names: tuple[str, ...]
    macs: int


# Manifests store these keys, so their spelling is a format.
def operand_key(op: str, index: int) -> str:
    return f"{op}<{index}"


def result_key(op: str) -> str:
    return f"{op}>"


def is_result_key(key: str) -> bool:
    return key.endswith(">")


def op_of(key: str) -> str:
    return key[:-1] if is_result_key(key) else key.rpartition("<")[0]


@dataclass
class Evidence:
    """``observations``, ``profiles`` and ``extents`` are keyed by ``operand_key`` and ``result_key``, and
    the others by op name. ``unrounded`` says why no range can hold an op's result. ``members`` is for
    composite ops, and ``unfused`` says why an op that nearly ends one does not. ``rows`` are a synthetic
    sample of a layer's input, which for a convolution are patches, and ``bases`` what was made of those
    for rotated ops."""

    calibrated: bool = False
    runs: dict[str, Run] = field(default_factory=dict)
    observations: dict[str, Observation] = field(default_factory=dict)
    profiles: dict[str, Profile] = field(default_factory=dict)
    grams: dict[str, torch.Tensor] = field(default_factory=dict)
    rescaled: frozenset[str] = frozenset()
    extents: dict[str, Extent] = field(default_factory=dict)
    unrounded: dict[str, str] = field(default_factory=dict)
    members: dict[str, Members] = field(default_factory=dict)
    unfused: dict[str, str] = field(default_factory=dict)
    # Why a tensor has no range, where the ranges do not come from calibration.
    why_unseen: str = ""
    rows: dict[str, torch.Tensor] = field(default_factory=dict)
    bases: dict[str, Basis] = field(default_factory=dict)

    def copy(self) -> Evidence:
        tables = {name: dict(table) for name, table in vars(self).items() if isinstance(table, dict)}
        return replace(self, **tables)  # type: ignore[arg-type]

    def rescale(self, keys: Sequence[str], gain: torch.Tensor, headroom: float) -> None:
        """Note that the channels of these tensors are now multiplied by ``gain``.

        Their histograms no longer hold, so each range becomes the extremes times ``headroom``.
        """
        self.rescaled |= set(map(op_of, keys))
        before = {key: self.profiles.pop(key) for key in keys if key in self.profiles}
        before = {key: profile for key, profile in before.items() if profile.mean.shape == gain.shape}
        self.profiles.update({key: profile.scaled(gain) for key, profile in before.items()})
        observed = {key: self.observations.pop(key) for key in keys if key in self.observations}
        ranged = {
            key: seen.with_range(*(headroom * end for end in self.profiles[key].limits))
            for key, seen in observed.items()
            if key in before and seen.finite
        }
        # An operand may share the observation of an earlier result, which then covers both. The reverse
        # does not hold, as a pool in between narrows the range.
        results = {observed[key]: seen for key, seen in ranged.items() if is_result_key(key)}
        self.observations.update(ranged)
        self.observations.update({key: results[seen] for key, seen in observed.items() if seen in results})

    def scale_input(self, op: str, gain: torch.Tensor) -> None:
        """Note in a layer's rows and Gram matrix that its input's channels are multiplied by ``gain``."""
        if op in self.rows:
            self.rows[op] = self.rows[op] * gain.repeat_interleave(self.rows[op].shape[1] // len(gain))
        if op in self.grams:
            per_tap = gain.repeat_interleave(len(self.grams[op]) // len(gain))
            self.grams[op] = self.grams[op] * per_tap * per_tap[:, None]

    def widen(self, op: str, width: int) -> None:
        """Note that a linear layer has gained outputs."""
        if op in self.runs:
            self.runs[op] = replace(self.runs[op], shape=(*self.runs[op].shape[:-1], width))

    def move_result(self, source: str, destination: str) -> None:
        """Note that ``destination`` now computes what ``source`` did."""
        tables: tuple[dict[str, Any], ...] = (self.observations, self.profiles)
        for table in tables:
            table.pop(result_key(destination), None)
            if result_key(source) in table:
                table[result_key(destination)] = table[result_key(source)]

    def lend(self, source: str, destination: str) -> None:
        """Take what was seen of ``source`` to hold for ``destination`` too."""
        if source in self.runs:
            self.runs[destination] = self.runs[source]
        self.move_result(source, destination)
        if (seen := self.observations.get(operand_key(source, 0))) is not None:
            self.observations[operand_key(destination, 0)] = seen
