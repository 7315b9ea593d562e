"""The Gram matrix of a layer's input, from which the error that any weight causes can be computed."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor


@dataclass(frozen=True)
class Gram:
    """The ``blocks`` on the diagonal of the sum of the outer products of some ``rows``.

    ``held_out`` is the part of that sum which only serves to test a result. It may be empty.
    """

    blocks: tuple[Tensor, ...]
    rows: int
    held_out: tuple[Tensor, ...] = ()

    @property
    def columns(self) -> list[slice]:
        """The features that each block covers."""
        size = len(self.blocks[0])
        return [slice(index * size, index * size + len(block)) for index, block in enumerate(self.blocks)]

    def mapped(self, change: Callable[[Tensor, slice], Tensor]) -> "Gram":
        """Apply a function to each block and its features."""
        blocks, held_out = (tuple(map(change, each, self.columns)) for each in (self.blocks, self.held_out))
        return replace(self, blocks=blocks, held_out=held_out)

    def scaled(self, gain: Tensor) -> "Gram":
        """The matrix for features that are multiplied by ``gain``."""
        return self.mapped(lambda block, columns: block * gain[columns] * gain[columns, None])
