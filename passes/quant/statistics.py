"""What calibration measured. It is read-only, and holds no decisions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from .gram import Gram
from .qparams import QMAX


# Manifests store these keys, so their spelling is a format.
def operand_key(op: str, index: int) -> str:
    return f"{op}<{index}"


def result_key(op: str) -> str:
    return f"{op}>"


def is_result_key(key: str) -> bool:
    return key.endswith(">")


def op_of(key: str) -> str:
    return key[:-1] if is_result_key(key) else key.rpartition("<")[0]


@dataclass(frozen=True)
class OpShapes:
    """One op's calls. Shapes are the greatest size seen on each axis; a mixed dtype is None."""

    dtype: torch.dtype | None
    ranks: range
    shape: tuple[int, ...]
    input_shape: tuple[int, ...]
    input_is_broadcast: bool

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class ChannelStats:
    """One tensor's channels: their extremes, mean and mean square."""

    low: Tensor
    high: Tensor
    mean: Tensor
    power: Tensor

    @property
    def magnitude(self) -> Tensor:
        return torch.maximum(-self.low, self.high)

    @property
    def variance(self) -> Tensor:
        return (self.power - self.mean.square()).clamp(min=0)

    @property
    def limits(self) -> tuple[float, float]:
        return min(float(self.low.min()), 0.0), max(float(self.high.max()), 0.0)

    def scaled(self, gain: Tensor) -> "ChannelStats":
        return ChannelStats(self.low * gain, self.high * gain, self.mean * gain, self.power * gain.square())


@dataclass(frozen=True)
class TensorStats:
    """A tensor's extremes, and the mean square of its non-zero values. Zeros are quantized exactly."""

    low: float
    high: float
    power: float

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorStats | None":
        """None unless the tensor holds finite floats."""
        if not tensor.is_floating_point() or tensor.is_nested or tensor.is_sparse or not tensor.numel():
            return None
        values = tensor.detach().float()
        power = float(values.square().sum()) / max(int(values.count_nonzero()), 1)
        return cls(float(values.min()), float(values.max()), power) if math.isfinite(power) else None

    @property
    def scale(self) -> float:
        """The scale that the tensor would have with qparams of its own."""
        return (max(self.high, 0.0) - min(self.low, 0.0)) / QMAX


@dataclass(frozen=True)
class Statistics:
    """A pass that changes what a tensor holds makes new statistics for it, with ``updated``.

    Attributes:
        shapes: The shapes of each op that ran, by op name.
        channel_stats: Per-channel statistics, by ``operand_key`` and ``result_key``.
        tensor_stats: Per-tensor statistics, by the same keys.
        grams: The Gram matrix of a layer's input, by op name.
        rows: Synthetic rows with the statistics of a layer's input. Those of a convolution are patches.
    """

    shapes: Mapping[str, OpShapes] = field(default_factory=dict)
    channel_stats: Mapping[str, ChannelStats] = field(default_factory=dict)
    tensor_stats: Mapping[str, TensorStats] = field(default_factory=dict)
    grams: Mapping[str, Gram] = field(default_factory=dict)
    rows: Mapping[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for table in fields(self):
            if isinstance(entries := getattr(self, table.name), dict):
                object.__setattr__(self, table.name, MappingProxyType(entries))

    def updated(self, **changes: Mapping[str, Any]) -> "Statistics":
        """A copy with new entries in some tables. None removes an entry."""
        tables: dict[str, Any] = {}
        for name, entries in changes.items():
            tables[name] = {key: x for key, x in {**getattr(self, name), **entries}.items() if x is not None}
        return replace(self, **tables)
