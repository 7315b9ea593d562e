"""Rounded weights, as plain data."""

from dataclasses import dataclass

import torch

from ..notices import acknowledge_quantized_dtypes

WEIGHT_LIMIT = 127
FLOAT16_MAX = 65504.0


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """Signed 8-bit levels in the op's own layout, with one scale, or one per index of ``axis``."""

    levels: torch.Tensor
    scale: torch.Tensor
    zero_point: torch.Tensor
    axis: int | None

    @classmethod
    def of(
        cls, weight: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor, axis: int | None
    ) -> "QuantizedWeight":
        scale, zero_point = scale.float().reshape(-1), zero_point.long().reshape(-1)
        # Multiplying by the reciprocal rounds ties as torch's own quantizers do.
        scaled = weight.detach().float() * _along(scale.reciprocal(), axis, weight)
        levels = scaled.round_().add_(_along(zero_point, axis, weight)).clamp_(-128, 127)
        return cls(levels.to(torch.int8, memory_format=torch.contiguous_format), scale, zero_point, axis)

    @property
    def nbytes(self) -> int:
        return self.levels.numel()

    def centered(self) -> torch.Tensor:
        """The levels less their zero point, as floats."""
        return self.levels.float().sub_(_along(self.zero_point, self.axis, self.levels))

    def dequantize(self) -> torch.Tensor:
        return self.centered().mul_(_along(self.scale, self.axis, self.levels))

    def row_sums(self) -> torch.Tensor:
        return (self.levels.sum(1) - self.zero_point * self.levels.shape[1]) * self.scale

    def as_qint8(self) -> torch.Tensor:
        acknowledge_quantized_dtypes()
        ops = torch.ops.aten
        if self.axis is None:
            made = ops._make_per_tensor_quantized_tensor(self.levels, float(self.scale), int(self.zero_point))
        else:
            made = ops._make_per_channel_quantized_tensor(
                self.levels, self.scale.double(), self.zero_point, self.axis
            )
        tensor: torch.Tensor = made
        return tensor

    def as_unscaled_qint8(self) -> torch.Tensor:
        """The levels of a symmetric weight, with a scale of 1."""
        return QuantizedWeight(self.levels, torch.ones(1), torch.zeros(1), None).as_qint8()


@dataclass(frozen=True, eq=False)
class HalfWeight:
    values: torch.Tensor

    @classmethod
    def of(cls, weight: torch.Tensor) -> "HalfWeight":
        return cls(weight.detach().clamp(-FLOAT16_MAX, FLOAT16_MAX).half().contiguous())

    @property
    def nbytes(self) -> int:
        return 2 * self.values.numel()

    def dequantize(self) -> torch.Tensor:
        return self.values.float()


@dataclass(frozen=True, eq=False)
class RowwiseTable:
    """An embedding table in torch's fused format: each row's levels, then its scale and offset."""

    packed: torch.Tensor
    bits: int
    width: int

    @classmethod
    def of(cls, table: torch.Tensor, bits: int) -> "RowwiseTable":
        rows = table.detach().float().contiguous()
        if bits == 4 and rows.shape[1] % 2:
            rows = torch.cat([rows, rows[:, -1:]], 1)
        prepack = getattr(torch.ops.quantized, f"{cls.family(bits)}_prepack")
        return cls(prepack(rows), bits, table.shape[1])

    @staticmethod
    def family(bits: int) -> str:
        return "embedding_bag_byte" if bits == 8 else "embedding_bag_4bit"

    @property
    def nbytes(self) -> int:
        return self.packed.numel()

    def dequantize(self) -> torch.Tensor:
        rows: torch.Tensor = getattr(torch.ops.quantized, f"{self.family(self.bits)}_unpack")(self.packed)
        return rows[:, : self.width].contiguous()


Weight = QuantizedWeight | HalfWeight | RowwiseTable


def pair_bound(weight: torch.Tensor) -> torch.Tensor:
    """Per output channel, the largest magnitude of one weight or of two that a kernel adds up.

    Without VNNI, x86 adds two neighbouring products in 16 bits. With activations up to 255 that
    saturates unless the two weights' levels sum to at most 128 in magnitude. oneDNN pairs input
    channels; fbgemm pairs along the flattened (*kernel, input channel) filter.
    """
    taps = weight.detach().reshape(*weight.shape[:2], -1).transpose(1, 2)
    bound = taps.abs().amax((1, 2))
    orders = [taps] if taps.shape[2] % 2 == 0 else [taps, taps.reshape(len(taps), 1, -1)]
    for order in orders:
        if order.shape[2] > 1:
            sums = order[:, :, 0:-1:2] + order[:, :, 1::2]
            bound = torch.maximum(bound, sums.abs_().amax((1, 2)))
    return bound.float()


def _along(values: torch.Tensor, axis: int | None, like: torch.Tensor) -> torch.Tensor:
    return values.view([-1 if index == axis else 1 for index in range(like.dim())])
