"""Observers that do not derive qparams from what they see."""

import math

import torch
from torch import Tensor

from ..passes.errors import ConfigError
from .base import Observer, quant_range


class FixedQParamsObserver(Observer):
    """Gives the same scale and zero point whatever it sees."""

    scale: Tensor
    zero_point: Tensor

    def __init__(
        self,
        scale: float,
        zero_point: int,
        dtype: torch.dtype = torch.quint8,
        qscheme: torch.qscheme = torch.per_tensor_affine,
        quant_min: int | None = None,
        quant_max: int | None = None,
    ) -> None:
        super().__init__(dtype)
        self.qscheme = qscheme
        self.quant_min, self.quant_max = quant_range(dtype, False, quant_min, quant_max)
        if not (0 < scale < math.inf and self.quant_min <= zero_point <= self.quant_max):
            raise ConfigError(
                f"The scale must be positive and the zero point between {self.quant_min} and "
                f"{self.quant_max}; they are {scale} and {zero_point}."
            )
        self.register_buffer("scale", torch.tensor([scale], dtype=torch.float32))
        self.register_buffer("zero_point", torch.tensor([zero_point]))

    @torch.jit.export
    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        return self.scale.clone(), self.zero_point.clone()


class PlaceholderObserver(Observer):
    """Only carries settings, for schemes that need no statistics: float16 and embedding tables."""

    def __init__(
        self, dtype: torch.dtype = torch.float32, custom_op_name: str = "", is_dynamic: bool = False
    ) -> None:
        super().__init__(dtype)
        self.custom_op = custom_op_name
        self.is_dynamic = is_dynamic

    @torch.jit.export
    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        raise RuntimeError("a PlaceholderObserver has no qparams")


class RecordingObserver(Observer):
    """Keeps a float32 copy of every tensor that it sees, for debugging."""

    values: Tensor
    shapes: Tensor

    def __init__(self, dtype: torch.dtype = torch.quint8) -> None:
        super().__init__(dtype)
        # Flat buffers, so that the state dict holds the record. A shape is its rank, then its sizes.
        self.register_buffer("values", torch.empty(0))
        self.register_buffer("shapes", torch.empty(0, dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        self.values = torch.cat([self.values, x.detach().to(self.values.device, torch.float32).reshape(-1)])
        shape = torch.tensor([x.dim()] + list(x.size()), device=self.shapes.device)
        self.shapes = torch.cat([self.shapes, shape])
        return x

    @torch.jit.export
    def get_tensor_value(self) -> list[Tensor]:
        numbers: list[int] = self.shapes.tolist()
        tensors: list[Tensor] = []
        start = 0
        while len(numbers) > 0:
            shape, numbers = numbers[1 : 1 + numbers[0]], numbers[1 + numbers[0] :]
            count = 1
            for size in shape:
                count *= size
            tensors.append(self.values[start : start + count].reshape(shape))
            start += count
        return tensors

    @torch.jit.export
    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        raise RuntimeError("a RecordingObserver has no qparams")
