"""Sizes and layouts of results, where sizes may be symbolic.

Comparing symbolic sizes adds a guard, which narrows the sizes that a program takes. So these helpers
compare sizes only where the result depends on it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

# An int, a SymInt, or None for a size that only the data of a tensor can tell.
Size: TypeAlias = Any

_LARGE = 1 << 20


@dataclass(frozen=True)
class Meta:
    """A dense tensor. ``dim_order`` lists its axes from the outermost in memory to the innermost."""

    shape: Sequence[Size]
    dtype: torch.dtype
    dim_order: Sequence[int]

    def stride(self) -> list[int]:
        """The strides when every free size is large."""
        return _dense_strides([typical(size) for size in self.shape], self.dim_order)

    def empty(self, like: Tensor) -> Tensor:
        shape = [torch.library.get_ctx().new_dynamic_size() if size is None else size for size in self.shape]
        return like.new_empty_strided(shape, _dense_strides(shape, self.dim_order), dtype=self.dtype)


def contiguous(shape: Sequence[Size], dtype: torch.dtype = torch.float32) -> Meta:
    return Meta(shape, dtype, list(range(len(shape))))


def channels_last(shape: Sequence[Size], dtype: torch.dtype, axes: int) -> Meta:
    """An image with this many spatial axes, and with or without a batch axis."""
    order = list(range(len(shape)))
    order.append(order.pop(-axes - 1))
    return Meta(shape, dtype, order)


def in_order_of(strides: Sequence[Size], shape: Sequence[Size], dtype: torch.dtype) -> Meta:
    """A tensor whose axes are ordered by these strides, as ``dense_strides`` in the library orders them."""
    strides = [0 if typical(size) == 1 else typical(step) for size, step in zip(shape, strides, strict=True)]
    inner_first: list[int] = []
    for axis in reversed(range(len(shape))):
        further_out = (at for at, other in enumerate(inner_first) if strides[other] > strides[axis] > 0)
        inner_first.insert(next(further_out, len(inner_first)), axis)
    return Meta(shape, dtype, inner_first[::-1])


def largest(operands: Sequence[Tensor | Meta]) -> Tensor | Meta:
    """The first operand with the most elements, whose layout the result takes."""
    return max(operands, key=lambda x: math.prod(map(typical, x.shape)))


def elementwise(operands: Sequence[Tensor | Meta], dtype: torch.dtype) -> Meta:
    """The result of arithmetic that broadcasts its operands."""
    shape: list[Size] = [1] * max(len(x.shape) for x in operands)
    for x in operands:
        for axis, size in enumerate(x.shape, len(shape) - len(x.shape)):
            shape[axis] = _broadcast(shape[axis], size)
    leader = largest(operands)
    strides = [
        0 if is_known(size == 1) else step for size, step in zip(leader.shape, leader.stride(), strict=True)
    ]
    return in_order_of([0] * (len(shape) - len(strides)) + strides, shape, dtype)


def typical(size: Size) -> int:
    """The value of a size or a stride when every free size is large. It orders axes without a guard."""
    if isinstance(size, torch.SymInt):
        expression = size.node.expr
        return int(expression.subs(dict.fromkeys(expression.free_symbols, _LARGE)))
    return _LARGE if size is None else int(size)


def is_known(condition: Any) -> bool:
    """Whether a condition holds whatever the free sizes are."""
    # This module imports SymPy, which would slow down every import of jitquant.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def _broadcast(first: Size, second: Size) -> Size:
    if first is None or second is None:
        return None
    if is_known(first == 1):
        return second
    if is_known(second == 1) or first == second:
        return first
    return torch.broadcast_shapes([first], [second])[0]


def _dense_strides(shape: Sequence[Size], dim_order: Sequence[int]) -> list[Size]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(dim_order):
        strides[axis] = step
        step = step * (1 if is_known(shape[axis] == 0) else shape[axis])
    return strides
