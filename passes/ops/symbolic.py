"""Symbolic shapes, which show where a tensor's samples and positions lie.

A size is a product of symbols, such as ``12 * BATCH``. An axis lists its factors from the outermost, so
that it can be split again after a reshape has merged it: ``(BATCH, 12)`` is not ``(12, BATCH)``.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from ..ir import Value


class Unproved(Exception):
    """What an op does to samples or positions is unknown, or is to mix them. The message follows its name."""


@dataclass(frozen=True, eq=False)
class Symbol:
    """An unknown integer. The graph may hold it as ``value``, and may have read it off a tensor's ``axis``.

    Unless it ``is_size``, it may be negative.
    """

    value: Value | None = None
    axis: int | None = None
    is_size: bool = True


@dataclass(frozen=True)
class Size:
    coefficient: Fraction
    powers: frozenset[tuple[Symbol, int]] = frozenset()

    @classmethod
    def of(cls, known: int | Symbol) -> Size:
        if isinstance(known, Symbol):
            return cls(Fraction(1), frozenset({(known, 1)}))
        return cls(Fraction(known))

    def __mul__(self, other: Size) -> Size:
        powers = Counter(dict(self.powers))
        powers.update(dict(other.powers))
        return Size(self.coefficient * other.coefficient, frozenset(x for x in powers.items() if x[1]))

    def __pow__(self, exponent: int) -> Size:
        if exponent < 0 and not self.coefficient:
            raise Unproved("has an empty operand")
        return Size(
            self.coefficient**exponent, frozenset((x, n * exponent) for x, n in self.powers if exponent)
        )

    def __truediv__(self, other: Size) -> Size:
        return self * other**-1

    @property
    def constant(self) -> int | None:
        return int(self.coefficient) if self.is_whole and not self.powers else None

    @property
    def symbols(self) -> list[Symbol]:
        return [symbol for symbol, _ in self.powers]

    @property
    def is_whole(self) -> bool:
        """Whether it is an integer, whatever its symbols are."""
        return self.coefficient.denominator == 1 and all(power > 0 for _, power in self.powers)

    @property
    def is_natural(self) -> bool:
        """Whether it cannot be negative."""
        return self.coefficient >= 0 and all(symbol.is_size for symbol in self.symbols)

    @property
    def is_fixed(self) -> bool:
        """Whether it stays the same if the batch is split or its padding is trimmed."""
        return not (self.power(BATCH) or self.power(LENGTH))

    def power(self, base: Size) -> int:
        """The exponent of a size that is one symbol."""
        return dict(self.powers).get(base.symbols[0], 0)


def unknown() -> Size:
    return Size.of(Symbol())


ONE = Size.of(1)
# The numbers of samples and of positions in the part of a batch that is being computed.
BATCH, LENGTH = unknown(), unknown()
# The same two numbers for the whole batch, as the caller gave it.
WHOLE = {BATCH: unknown(), LENGTH: unknown()}

Axis = tuple[Size, ...]
Shape = tuple[Axis, ...]


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, ONE)


def axis_of(*factors: Size) -> Axis:
    """The axis with these factors, in its one spelling. An axis of size 1 has none."""
    runs = itertools.groupby(factors, lambda factor: factor.is_fixed)
    merged = [factor for is_fixed, run in runs for factor in ([product(run)] if is_fixed else run)]
    return tuple(factor for factor in merged if factor != ONE)


def sized(size: int | None) -> Axis:
    """An axis of a known size, or else of a new unknown one."""
    return axis_of(unknown() if size is None else Size.of(size))


def is_fixed(*axes: Axis) -> bool:
    return all(factor.is_fixed for axis in axes for factor in axis)


def count(shape: Shape, factor: Size) -> int:
    return sum(axis.count(factor) for axis in shape)


def broadcast(shapes: Sequence[Shape]) -> Shape:
    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=())
    return tuple(map(_broadcast_axes, columns))[::-1]


def _broadcast_axes(axes: Iterable[Axis]) -> Axis:
    distinct = list(dict.fromkeys(axis for axis in axes if axis))
    if len(distinct) < 2:
        return distinct[0] if distinct else ()
    if not is_fixed(*distinct):
        raise Unproved("pairs samples or positions with another axis")
    # An unknown size may be 1, and a known one is not.
    return next((axis for axis in distinct if product(axis).constant is not None), sized(None))


def reshaped(shape: Shape, sizes: Sequence[Size]) -> Shape:
    """The shape after a reshape. No new axis may end within the samples or within the positions."""
    sizes = _without_minus_one(sizes, product(itertools.chain(*shape)))
    # These alternate: a fixed factor, which may be 1, then the batch or the length, and so on.
    factors = [ONE]
    for factor in itertools.chain(*shape):
        factors[-1:] = [factors[-1] * factor] if factor.is_fixed else [factors[-1], factor, ONE]
    axes = []
    for size in sizes:
        taken = 2 * (size.power(BATCH) + size.power(LENGTH))
        if not 0 <= taken < len(factors):
            raise Unproved(_SPLITS)
        outer, factors = factors[:taken], factors[taken:]
        inner = size / product(outer)
        if not inner.is_fixed or (outer and not (outer[0].is_whole and inner.is_whole)):
            raise Unproved(_SPLITS)
        factors[0] /= inner
        axes.append(axis_of(*outer, inner))
    if len(factors) > 1:
        raise Unproved(_SPLITS)
    return tuple(axes)


_SPLITS = "has sizes that may not keep samples apart"


def _without_minus_one(sizes: Sequence[Size], total: Size) -> list[Size]:
    stated = [size for size in sizes if size.constant != -1]
    if not all(size.is_natural for size in stated):
        raise Unproved(_SPLITS)
    return [total / product(stated) if size.constant == -1 else size for size in sizes]
