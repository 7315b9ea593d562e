"""The Hadamard rotation of a layer's input features, after which no feature is an outlier.

With H an orthonormal and symmetric matrix, and any factors f but 0:

    x @ W.T = ((x * f) @ H) @ ((W / f) @ H).T

H has Hadamard blocks on its diagonal, which spread each outlier of a row, or of the weight, over a block.
"""

import functools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .weights import IntegerView, Weight

BLOCK = 64


@dataclass(frozen=True, eq=False)
class Rotation:
    """``importance`` is the relative power of the input in each rotated feature, if that was measured."""

    factors: Tensor
    importance: Tensor | None = None

    @staticmethod
    @functools.cache
    def plain(width: int) -> "Rotation":
        """The rotation that needs no data. Random signs keep a common mean from ending up in one feature."""
        signs = torch.randint(2, [width], generator=torch.Generator().manual_seed(0), dtype=torch.float32)
        return Rotation(2 * signs - 1)

    @staticmethod
    def smoothed(gain: Tensor) -> "Rotation":
        """The plain rotation, for features that are first multiplied by ``gain``."""
        return Rotation(Rotation.plain(len(gain)).factors * gain)

    @property
    def blocks(self) -> tuple[Tensor, Tensor]:
        """The last arguments of ``rotate``."""
        return _hadamard(BLOCK), _remainder(len(self.factors) % BLOCK)

    def of_rows(self, rows: Tensor) -> Tensor:
        return rotate(rows * self.factors, *self.blocks)

    def of_weight(self, weight: Tensor) -> Tensor:
        return rotate(weight.detach().float() / self.factors, *self.blocks)

    def of_gram(self, gram: Tensor) -> Tensor:
        return self.of_rows(self.of_rows(gram).t())


def rotate(x: Tensor, block: Tensor, remainder: Tensor) -> Tensor:
    """``x @ H`` by small float products."""
    whole = x.size(-1) - remainder.size(0)
    blocks = x.narrow(-1, 0, whole).unflatten(-1, [whole // block.size(0), block.size(0)])
    rotated: Tensor = (blocks @ block).flatten(-2)
    if remainder.size(0) > 0:
        rotated = torch.cat([rotated, x.narrow(-1, whole, remainder.size(0)) @ remainder], -1)
    return rotated


@functools.cache
def _hadamard(size: int) -> Tensor:
    """Sylvester's matrix for a power of two, with rows of length 1."""
    signs = torch.ones(1, 1, dtype=torch.float32)
    while len(signs) < size:
        signs = torch.cat([torch.cat([signs, signs], 1), torch.cat([signs, -signs], 1)])
    return signs.mul(size**-0.5)


@functools.cache
def _remainder(width: int) -> Tensor:
    """The matrix for the features past the last whole block, with blocks in falling powers of two."""
    sizes = [1 << bit for bit in reversed(range(width.bit_length())) if width >> bit & 1]
    matrix: Tensor = torch.block_diag(torch.empty(0, 0, dtype=torch.float32), *map(_hadamard, sizes))
    return matrix


@dataclass(frozen=True, eq=False)
class RotatedWeight(Weight):
    """A matrix that was ``quantized`` after a rotation. Its integers and scales are the rotated matrix's."""

    quantized: Weight
    rotation: Rotation

    @property
    def shape(self) -> torch.Size:
        return self.quantized.shape

    def dequantize(self) -> Tensor:
        return rotate(self.quantized.dequantize(), *self.rotation.blocks).mul_(self.rotation.factors)

    def integer_view(self) -> IntegerView | None:
        return self.quantized.integer_view()

    def with_levels(self, levels: Tensor) -> Weight:
        return replace(self, quantized=self.quantized.with_levels(levels))
