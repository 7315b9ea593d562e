"""What all observers share, and the computation of qparams from a range."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from ..passes.errors import ConfigError
from ..passes.quant.qparams import SMALLEST_SCALE
from .merging import load_merged, merged_state

_DTYPE_RANGES = {
    torch.quint8: (0, 255),
    torch.uint8: (0, 255),
    torch.qint8: (-128, 127),
    torch.int8: (-128, 127),
}
PER_CHANNEL = (torch.per_channel_affine, torch.per_channel_symmetric)


class Factory(functools.partial):  # type: ignore[type-arg]
    """An observer class with some of its arguments given."""

    def with_args(self, **arguments: Any) -> "Factory":
        return Factory(self.func, **{**self.keywords, **arguments})


class Observer(nn.Module):
    """Returns its input unchanged. ``calculate_qparams`` gives a scale and a zero point."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, x: Tensor) -> Tensor:
        return x

    @classmethod
    def with_args(cls, **arguments: Any) -> Factory:
        return Factory(cls, **arguments)

    @torch.jit.unused
    def merge(self, other: nn.Module) -> None:
        """Add what another observer of the same kind has seen."""
        load_merged(self, merged_state(self.state_dict(), other.state_dict()))

    @torch.jit.unused
    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # A buffer's shape may depend on what was observed, so take the saved one's.
        for name, buffer in list(self.named_buffers(recurse=False)):
            if (saved := state_dict.get(prefix + name)) is not None and saved.shape != buffer.shape:
                setattr(self, name, buffer.new_empty(saved.shape))
        nn.Module._load_from_state_dict(self, state_dict, prefix, *rest)


class RangeObserver(Observer):
    """Keeps a range in ``min_val`` and ``max_val``, which is empty until a finite value is seen."""

    min_val: Tensor
    max_val: Tensor

    # The affine scheme, then the symmetric one.
    _QSCHEMES = (torch.per_tensor_affine, torch.per_tensor_symmetric)

    def __init__(
        self,
        dtype: torch.dtype = torch.quint8,
        qscheme: torch.qscheme = torch.per_tensor_affine,
        reduce_range: bool = False,
        quant_min: int | None = None,
        quant_max: int | None = None,
        eps: float = SMALLEST_SCALE,
    ) -> None:
        super().__init__(dtype)
        if qscheme not in (qschemes := self._QSCHEMES):
            raise ConfigError(f"{type(self).__name__} takes a qscheme among {qschemes}, not {qscheme}.")
        self.qscheme = qscheme
        self.symmetric = qscheme == qschemes[1]
        self.reduce_range = reduce_range
        self.quant_min, self.quant_max = quant_range(dtype, reduce_range, quant_min, quant_max)
        self.eps = eps
        self.register_buffer("min_val", torch.tensor(math.inf))
        self.register_buffer("max_val", torch.tensor(-math.inf))

    @torch.jit.export
    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        low, high = self._range()
        return self._qparams(low, high)

    @torch.jit.export
    def reset_min_max_vals(self) -> None:
        self.min_val.resize_([]).fill_(math.inf)
        self.max_val.resize_([]).fill_(-math.inf)

    def _update(self, low: Tensor, high: Tensor) -> None:
        self.min_val.clamp_(max=low)
        self.max_val.clamp_(min=high)

    def _range(self) -> tuple[Tensor, Tensor]:
        return self.min_val, self.max_val

    def _qparams(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        unseen = (low > high).reshape(-1)
        low, high = low.reshape(-1), high.reshape(-1)
        if not self.symmetric:
            # Zero must be exact, since it is what padding and ReLU produce.
            low, high = low.clamp(max=0.0), high.clamp(min=0.0)
        steps = self.quant_max - self.quant_min
        half_span = torch.maximum(-low, high) if self.symmetric else high / 2 - low / 2
        scale = (half_span / (steps / 2)).clamp_(min=self.eps).masked_fill_(unseen, 1.0)
        if self.symmetric:
            middle = 0 if self.quant_min < 0 else (self.quant_min + self.quant_max + 1) // 2
            return scale, torch.full_like(scale, middle, dtype=torch.int64)
        zero_point = self.quant_min - torch.round(low / scale).long()
        return scale, zero_point.clamp(self.quant_min, self.quant_max).masked_fill(unseen, 0)


def quant_range(
    dtype: torch.dtype, reduce_range: bool, quant_min: int | None, quant_max: int | None
) -> tuple[int, int]:
    if dtype not in _DTYPE_RANGES:
        raise ConfigError(f"Observers take an 8-bit dtype such as torch.quint8, not {dtype}.")
    lowest, highest = _DTYPE_RANGES[dtype]
    low = lowest if quant_min is None else quant_min
    high = highest if quant_max is None else quant_max
    if reduce_range:
        low, high = math.trunc(low / 2), high // 2
    if not (lowest <= low <= 0 <= high <= highest and low < high):
        raise ConfigError(
            f"quant_min and quant_max must differ, include 0 and fit {dtype}; they are {low} and {high}."
        )
    return low, high


def flat(x: Tensor) -> Tensor:
    """The elements in any order, with no copy if the channels are last."""
    return (x.permute(0, 2, 3, 1) if x.is_contiguous(memory_format=torch.channels_last) else x).reshape(-1)


def finite_values(x: Tensor, device: torch.device) -> Tensor:
    """The finite elements, as flat float32 on the observer's device."""
    values = flat(x.detach().to(device, torch.float32))
    return values if bool(values.sum().isfinite()) else values[values.isfinite()]
