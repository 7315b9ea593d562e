"""What a kernel requires of its weights' integers and scales."""

from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from .qparams import SMALLEST_SCALE

WEIGHT_LIMIT = 127
# The most that two quantized weights may sum to, if their products with 8-bit activations are to fit in 16
# bits.
PAIR_LIMIT = 128
LEAST_SCALE = 1e-30

_INT16_MAX = 2**15 - 1


class Pairing(Enum):
    """Which two weights' products a kernel adds in 16 bits."""

    STOCK = auto()
    """Any two that one of torch's kernels may, in the op's own layout: see ``pair_bound``."""
    FILTER = auto()
    """Neighbours in each output channel's flattened (*window, input channel) filter."""
    ROWS = auto()
    """Vertical neighbours in each column of a depthwise window, whose slices follow one another."""

    def bound(self, weight: Tensor) -> Tensor:
        """Per output channel, the largest magnitude of one weight or of a pair's sum."""
        if self is Pairing.STOCK:
            return pair_bound(weight)
        if self is Pairing.FILTER:
            return pair_bound(weight.movedim(1, -1).flatten(1))
        columns = weight.flatten(2, -2).transpose(-1, -2).flatten(0, -2)
        return pair_bound(columns).view(len(weight), -1).amax(1)


@dataclass(frozen=True)
class WeightLimits:
    """``Target.weight_limits`` gives these, and all code that quantizes or checks weights reads them.

    With ``bounds_pairs``, scales and integers that jitquant chooses keep to ``PAIR_LIMIT``. A kernel that
    ``saturates`` is wrong beyond it. A ``symmetric`` one takes no zero point but 0, and one without
    ``channel_scales`` takes one scale for a whole weight.
    """

    bounds_pairs: bool
    saturates: bool
    symmetric: bool
    channel_scales: bool
    pairing: Pairing = Pairing.STOCK

    @property
    def scales_transposed_outputs(self) -> bool:
        """Whether a transposed convolution is packed by output channel, and so has a scale for each."""
        return self.pairing is not Pairing.STOCK

    def finest_scale(self, matrix: Tensor) -> Tensor:
        """Per output channel, the finest scale at which a weight keeps to the limits."""
        if self.bounds_pairs:
            bound = self.pairing.bound(matrix)
        else:
            bound = matrix.detach().flatten(1).abs().amax(1).float()
        # An empty channel takes any scale; a tiny one would overflow the bias.
        bound = torch.where(bound > 0, bound, bound.max().clamp(min=SMALLEST_SCALE))
        return bound.div_(WEIGHT_LIMIT).clamp_(min=LEAST_SCALE)

    def quant_max(self, bits: int) -> int:
        """The highest integer that keeps to the limits, whatever its neighbours are."""
        highest = (1 << (bits - 1)) - 1
        return min(highest, PAIR_LIMIT // 2 - 1) if self.bounds_pairs else highest

    def can_saturate(self, qvalues: Tensor, top_activation: int) -> bool:
        """Whether these weights can overflow with quantized activations of up to ``top_activation``."""
        return self.saturates and top_activation * float(pair_bound(qvalues.float()).max()) > _INT16_MAX

    def ranges_can_saturate(self, activation_values: int, weight_values: int) -> bool:
        """Whether some weight can overflow, given only how many quantized values each operand has."""
        return self.saturates and min(activation_values, weight_values) > PAIR_LIMIT


def pair_bound(weight: Tensor) -> Tensor:
    """Per output channel, the largest magnitude of one weight or of two that a kernel adds up.

    Without VNNI, x86 adds two neighbouring products in 16 bits. oneDNN pairs input channels; fbgemm
    pairs along the flattened (*kernel, input channel) filter.
    """
    taps = weight.detach().reshape(*weight.shape[:2], -1).transpose(1, 2)
    bound = taps.abs().amax((1, 2))
    orders = [taps] if taps.shape[2] % 2 == 0 else [taps, taps.reshape(len(taps), 1, -1)]
    for order in orders:
        if order.shape[2] > 1:
            sums = order[:, :, 0:-1:2] + order[:, :, 1::2]
            bound = torch.maximum(bound, sums.abs_().amax((1, 2)))
    return bound.float()
