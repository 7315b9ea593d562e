"""What an analysis assumes of the values from outside its region, and the run-time test of that."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor

from ..ir import Builder, Constant, Role, Value, types
from ..ops.symbolic import BATCH, LENGTH, ONE, Size


@dataclass(frozen=True)
class Input:
    """A tensor from outside. Each of its axes has the size ``BATCH``, ``LENGTH`` or ``ONE``, or any for None.

    One that ``broadcasts`` may also have 1 for any size, and lack the first axes.
    """

    value: Value
    sizes: tuple[Size | None, ...]
    broadcasts: bool = False

    def axes(self, size: Size) -> list[int]:
        """The axes of this size, counted from the last."""
        return [axis for axis, each in enumerate(self.sizes, -len(self.sizes)) if each == size]


@dataclass
class Assumptions:
    """The ``seed`` sets the batch size and the length. ``equal`` has integers that are one of these two,
    and ``floats`` has tensors that hold floats."""

    seed: Input
    inputs: dict[Input, None] = field(default_factory=dict)
    equal: dict[tuple[Value, Size], None] = field(default_factory=dict)
    floats: dict[Value, None] = field(default_factory=dict)
    conditions: list[Value] = field(default_factory=list)

    def sizes(self, build: Builder) -> dict[Size, Value]:
        """The whole batch's size and length. Either is 0 if the seed has another rank."""
        seed = self.seed
        found = {
            size: build.inline(_size, seed.value, len(seed.sizes), axis)
            for size in (BATCH, LENGTH)
            for axis in seed.axes(size)
        }
        return {LENGTH: Constant(1), ONE: Constant(1)} | found

    def test(self, build: Builder, sizes: dict[Size, Value]) -> Value:
        """Whether they all hold."""
        tests = [build.op("aten::gt.int", build.op("aten::numel", self.seed.value), 0), *self.conditions]
        tests += [build.op("aten::eq.int", value, sizes[size]) for value, size in self.equal]
        tests += [build.op("aten::is_floating_point", value) for value in self.floats]
        tests += [test for each in self.inputs if each != self.seed for test in _tests_of(build, each, sizes)]
        holds = build.op("aten::gt.int", sizes[BATCH], 0)
        for test in tests:
            holds = build.op("aten::__and__.bool", holds, test)
        holds.node.role = Role.ASSUMPTION
        return holds


def either(build: Builder, holds: Value, new: Value, old: Value) -> Value:
    """The ``new`` value if the assumptions hold, and else the ``old`` one."""
    return build.choose(holds, lambda _: new, lambda _: old)


def _size(x: Tensor, rank: int, axis: int) -> int:
    return x.size(axis) if x.dim() == rank else 0


def _tests_of(build: Builder, given: Input, sizes: dict[Size, Value]) -> Iterator[Value]:
    rank = len(given.sizes)
    yield build.op(
        "aten::le.int" if given.broadcasts else "aten::eq.int", build.op("aten::dim", given.value), rank
    )
    if any(given.sizes):
        actual = build.op("aten::add.t", [1] * rank, build.op("aten::size", given.value))
        actual.type = types.list_of(types.INT)
        for axis, size in enumerate(given.sizes, -rank):
            if size is not None:
                yield build.inline(_may_expand if given.broadcasts else _has_size, actual, axis, sizes[size])


def _has_size(sizes: list[int], axis: int, size: int) -> bool:
    return sizes[axis] == size


def _may_expand(sizes: list[int], axis: int, size: int) -> bool:
    return (sizes[axis] == size) | (sizes[axis] == 1)
