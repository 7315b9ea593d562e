"""The range that each activation will be quantized to. It starts as what the tensor's observer saw."""

import functools
from dataclasses import dataclass, replace

import torch

from . import observer_traits
from .qparams import QMAX, Channels, QParams


@dataclass(eq=False, frozen=True)
class ObservedRange:
    """``dtype`` is None if calibration never saw a float in the tensor.

    A pass that knows the range better than the observer gives it as ``limits``. Tensors that share a range
    share one object.
    """

    observer: torch.jit.ScriptModule
    dtype: torch.dtype | None
    finite: bool
    limits: tuple[float, float] | None = None

    def with_limits(self, low: float, high: float) -> "ObservedRange":
        return replace(self, limits=(low, high))

    @functools.cached_property
    def searched(self) -> "ObservedRange":
        """The range that the observer itself chooses. It is kept, as a histogram's search is slow."""
        return replace(self, limits=None)

    @functools.cached_property
    def qparams(self) -> QParams:
        if self.limits is not None:
            return QParams.covering(*self.limits)
        scale, zero_point = self.observer.calculate_qparams()
        top = getattr(self.observer, "quant_max", None) or QMAX
        if observer_traits.is_signed(self.observer):
            zero_point, top = zero_point + 128, QMAX
        if (axis := observer_traits.channel_axis(self.observer)) is None:
            return QParams(float(scale), int(zero_point), top)
        channels = Channels(axis, tuple(scale.tolist()), tuple(zero_point.tolist()))
        return QParams(float(scale.max()), int(zero_point[scale.argmax()]), top, channels=channels)


class Ranges(dict[str, ObservedRange]):
    """By ``operand_key`` and ``result_key``."""

    def usable(self, key: str) -> ObservedRange | None:
        """The range of a tensor in which calibration saw finite floats, and nothing else."""
        seen = self.get(key)
        return seen if seen and seen.finite and seen.dtype is not None else None
