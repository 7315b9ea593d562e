"""Quantized weights, as plain data."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch

from ..notices import acknowledge_quantized_dtypes
from .formats import WeightFormat
from .weight_limits import LEAST_SCALE, WEIGHT_LIMIT

FLOAT16_MAX = 65504.0


class IntegerView(NamedTuple):
    """A weight as ``levels * scale``, with integers of magnitude up to ``quant_max``. ``scale`` broadcasts.

    With a ``zero_point`` it is ``(levels - zero_point) * scale``, and no integer is negative.
    """

    levels: torch.Tensor
    scale: torch.Tensor
    quant_max: int
    zero_point: torch.Tensor | None = None


class Weight(Protocol):
    """What passes know of a quantized weight, in any format. Only emitters look further."""

    def __hash__(self) -> int:
        """A weight equals only itself, so that passes can find the ops that share one."""
        return id(self)

    @property
    def shape(self) -> torch.Size:
        """The shape of the float weight."""

    def dequantize(self) -> torch.Tensor:
        """The dequantized values, in float32."""

    def stored(self) -> torch.Tensor:
        """The tensor that the reference graph holds: a quantized or a float one, with the same values."""
        return self.dequantize()

    def integer_view(self) -> IntegerView | None:
        """The integers and their scales, or None unless a pass may choose other integers."""
        return None

    def with_levels(self, levels: torch.Tensor) -> "Weight":
        """This weight with other integers, if it has an ``integer_view``."""
        raise TypeError(f"A {type(self).__name__} has no integers to choose.")


@dataclass(frozen=True, eq=False)
class IntegerWeight(Weight):
    """``scale * (levels - zero_point)``. ``levels`` are the quantized values, in the op's own layout."""

    levels: torch.Tensor
    scale: torch.Tensor
    zero_point: torch.Tensor

    @property
    def shape(self) -> torch.Size:
        return self.levels.shape

    def centered(self) -> torch.Tensor:
        """The integers less their zero point, as floats."""
        return self.levels.float().sub_(self._per_element(self.zero_point))

    def dequantize(self) -> torch.Tensor:
        return self.centered().mul_(self._per_element(self.scale))

    def with_levels(self, levels: torch.Tensor) -> Weight:
        return replace(self, levels=levels.to(self.levels.dtype))

    @abstractmethod
    def _per_element(self, qparam: torch.Tensor) -> torch.Tensor:
        """``scale`` or ``zero_point``, in a shape that broadcasts against the weight."""


@dataclass(frozen=True, eq=False)
class QuantizedWeight(IntegerWeight):
    """Signed 8-bit integers, with one scale, or one per index of ``axis``."""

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

    def stored(self) -> torch.Tensor:
        return self.as_qint8()

    def integer_view(self) -> IntegerView | None:
        if self.zero_point.any():
            return None
        return IntegerView(self.levels, self._per_element(self.scale), WEIGHT_LIMIT)

    def row_sums(self) -> torch.Tensor:
        return (self.levels.sum(1, dtype=torch.int32) - self.zero_point * self.levels.shape[1]) * self.scale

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
        """The integers of a symmetric weight, with a scale of 1."""
        return QuantizedWeight(self.levels, torch.ones(1), torch.zeros(1), None).as_qint8()

    def _per_element(self, qparam: torch.Tensor) -> torch.Tensor:
        return _along(qparam, self.axis, self.levels)


@dataclass(frozen=True, eq=False)
class HalfWeight(Weight):
    values: torch.Tensor

    @classmethod
    def of(cls, weight: torch.Tensor) -> "HalfWeight":
        return cls(weight.detach().clamp(-FLOAT16_MAX, FLOAT16_MAX).half().contiguous())

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def stored(self) -> torch.Tensor:
        return self.values

    def dequantize(self) -> torch.Tensor:
        return self.values.float()


@dataclass(frozen=True, eq=False)
class RowwiseEmbedding(Weight):
    """An embedding table in torch's fused format: each row's integers, then its scale and offset."""

    packed: torch.Tensor
    bits: int
    width: int

    @classmethod
    def of(cls, table: torch.Tensor, bits: int) -> "RowwiseEmbedding":
        rows = table.detach().float().contiguous()
        if bits == 4 and rows.shape[1] % 2:
            rows = torch.cat([rows, rows[:, -1:]], 1)
        prepack = getattr(torch.ops.quantized, f"{cls.family(bits)}_prepack")
        return cls(prepack(rows), bits, table.shape[1])

    @staticmethod
    def family(bits: int) -> str:
        return "embedding_bag_byte" if bits == 8 else "embedding_bag_4bit"

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self.packed), self.width])

    def dequantize(self) -> torch.Tensor:
        rows: torch.Tensor = getattr(torch.ops.quantized, f"{self.family(self.bits)}_unpack")(self.packed)
        return rows[:, : self.width].contiguous()


@dataclass(frozen=True, eq=False)
class GroupedWeight(IntegerWeight):
    """Signed integers with qparams for each group, one to a byte. Packing them closer is up to a kernel.

    ``scale`` and ``zero_point`` have a row for each output channel and a column for each group, of which
    the last may be short. Values go up to ``top``, and down to ``-top``, or with zero points ``-top - 1``.
    """

    format: WeightFormat
    top: int

    @classmethod
    def of(cls, weight: torch.Tensor, format: WeightFormat, top: int) -> "GroupedWeight":
        rows = weight.detach().float().flatten(1)
        width = rows.shape[1]
        size = min(format.group_size or width, width)
        groups = torch.nn.functional.pad(rows, (0, -width % size)).view(len(rows), -1, size)
        low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
        if format.symmetric:
            bottom, scale = -top, (torch.maximum(-low, high) / top).clamp(min=LEAST_SCALE)
            zero_point = torch.zeros_like(scale)
        else:
            bottom = -top - 1
            scale = (high / (top - bottom) - low / (top - bottom)).clamp(min=LEAST_SCALE)
            zero_point = bottom - (low / scale).round()
        levels = (groups / scale).round_().add_(zero_point).clamp_(bottom, top).to(torch.int8)
        levels = levels.flatten(1)[:, :width].reshape(weight.shape).contiguous()
        return cls(levels, scale.squeeze(2), zero_point.squeeze(2).to(torch.int8), format, top)

    def integer_view(self) -> IntegerView | None:
        if not self.format.symmetric:
            return None
        return IntegerView(self.levels, self._per_element(self.scale), self.top)

    def _per_element(self, qparam: torch.Tensor) -> torch.Tensor:
        return expand_groups(qparam, self.format, self.shape)


def expand_groups(per_group: torch.Tensor, format: WeightFormat, shape: torch.Size) -> torch.Tensor:
    """Repeat each group's value for each of its elements."""
    width = shape[1:].numel()
    repeated = per_group.float().repeat_interleave(min(format.group_size or width, width), 1)
    return repeated[:, :width].contiguous().view(shape)


def _along(values: torch.Tensor, axis: int | None, like: torch.Tensor) -> torch.Tensor:
    return values.view([-1 if index == axis else 1 for index in range(like.dim())])
