"""The quantization parameters of activations, as plain data.

A real value is ``scale * (qvalue - zero_point)``.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

QMAX = 255
SMALLEST_SCALE = torch.finfo(torch.float32).eps


class Channels(NamedTuple):
    """A scale and a zero point for each index of ``axis``, which may be negative."""

    axis: int
    scales: tuple[float, ...]
    zero_points: tuple[int, ...]


@dataclass(frozen=True)
class QParams:
    """How an activation is held in 8 unsigned bits. ``top`` is the observer's ``quant_max``.

    Only the reference target has ``channels``. The other fields are then those of the widest one.
    """

    scale: float
    zero_point: int
    top: int = QMAX
    channels: Channels | None = field(default=None, kw_only=True)

    @classmethod
    def covering(cls, low: float, high: float) -> "QParams":
        scale = float(torch.tensor((high - low) / QMAX).clamp(min=SMALLEST_SCALE))
        return cls(scale, min(round(-low / scale), QMAX))

    @property
    def limits(self) -> tuple[float, float]:
        """The least and greatest values that 8 bits can hold."""
        return -self.zero_point * self.scale, (QMAX - self.zero_point) * self.scale
