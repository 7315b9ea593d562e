"""The observer that picks qparams as torch's dynamic kernels do at run time."""

import math

import torch
from torch import Tensor

from .minmax import MinMaxObserver


class MinMaxDynamicQuantObserver(MinMaxObserver):
    """Gives exactly the qparams of torch's ``ChooseQuantizationParams``.

    That function mixes float32 and float64, floors the scale at the least normal float16, and
    anchors the zero point at whichever end of the range it judges more exact.
    """

    def __init__(self, dtype: torch.dtype = torch.quint8, reduce_range: bool = False) -> None:
        super().__init__(dtype, reduce_range=reduce_range)
        self.is_dynamic = True

    @torch.jit.export
    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        low, high = min(float(self.min_val), 0.0), max(float(self.max_val), 0.0)
        steps = self.quant_max - self.quant_min
        scale, floor = (high - low) / steps, _float32(6.1e-5)
        if _float32(scale) == 0.0 or math.isinf(_float32(1.0 / _float32(scale))):
            scale = 0.1
        elif scale < floor:
            if low == 0.0:
                high = _float32(floor * steps)
            elif high == 0.0:
                low = _float32(-floor * steps)
            else:
                stretch = _float32(floor / _float32(scale))
                low, high = _float32(low * stretch), _float32(high * stretch)
            scale = floor
        anchor_low = abs(self.quant_min) + low / scale < abs(self.quant_max) - high / scale
        exact = self.quant_min - low / scale if anchor_low else self.quant_max - high / scale
        zero_point = torch.full([1], exact, dtype=torch.float64).clamp(self.quant_min, self.quant_max)
        device = self.min_val.device
        return torch.tensor([scale], dtype=torch.float32, device=device), zero_point.round().long().to(device)


def _float32(value: float) -> float:
    return float(torch.full([1], value, dtype=torch.float64).float())
