"""Runs a batch in groups of samples that fit the cache, each without the padding that it does not need.

    %y = f(%x, %mask)          %extents, %order = sort(extents(%mask))
                               %rows, %length = the group at %start
                               %part = f(%x[%rows, :%length], %mask[%rows, :%length])
                               %y = placeholder::group_result(%part, %rows, ...)

This pass writes the code for one group, so that lowering sees a flat graph. ``group_loop`` then repeats it.
Input that is small, or lacks the shapes that the analysis assumed, is one group, and is not cut at all.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..analysis.aliasing import Aliases
from ..ir import Builder, Node, Value, types
from ..lowering.layout import relax_views
from ..ops.symbolic import BATCH, LENGTH, Size
from ..planning.passes import target_of
from ..program import Program
from . import group_loop, regions
from .assumptions import Input, either
from .capacity import capacity
from .extents import extents
from .interpreter import Use, nested
from .regions import Region

# One text is seldom padded, unless it is to a round length.
_ROUND_LENGTH = 32


def group_samples(program: Program) -> bool:
    """Split a batch whose samples do not mix into groups, and trim the padding that reaches no output."""
    grouping, changed = target_of(program).costs.grouping, False
    for name, method in program.methods.items():
        if grouping is None or not regions.is_large(program, method):
            continue
        region = regions.find_region(program, name)
        if not isinstance(region, Region):
            program.plan.batching.append(f"{name} runs a batch whole, as {region}")
        elif region.work >= regions.MIN_MULTIPLY_ADDS * _calibrated_batch(program, region):
            _Grouper(region, capacity(program, region, grouping), grouping.spare_rows).rewrite()
            method.body, changed = region.body, True
            program.plan.batching.append(f"{name} runs a batch in groups{_note_on_padding(region)}")
    if changed:
        relax_views(program, Aliases(program))
    return changed


def _note_on_padding(region: Region) -> str:
    if region.trims:
        return ", and skips trailing padding"
    return f"; it computes any padding, as {region.untrimmed}" if region.untrimmed else ""


def _calibrated_batch(program: Program, region: Region) -> int:
    seen = program.statistics.shapes.get(region.layer.name)
    return seen.shape[region.facts.seed.sizes.index(BATCH)] if seen else 1


@dataclass
class _Grouper:
    region: Region
    capacity: int
    spare_rows: int

    def rewrite(self) -> None:
        region, assumptions = self.region, self.region.facts.assumptions
        region.gather()
        build, after = Builder(region.nodes[0]), Builder.after(region.nodes[-1])
        self.whole = assumptions.sizes(build)
        batch, length, seed = self.whole[BATCH], self.whole[LENGTH], assumptions.seed.value
        if self.region.trims:
            is_large = build.inline(_may_be_padded, batch, length, self.spare_rows, _ROUND_LENGTH)
        else:
            is_large = build.inline(_exceeds, seed, batch, self.capacity)
        self.is_split = build.op("aten::__and__.bool", is_large, assumptions.test(build, self.whole))
        start, rows, self.part = self._next_group(build, seed)
        for each, uses in region.facts.edits.inputs.items():
            self._cut(build, each, uses, start, rows)
        for lookup in region.facts.edits.lookups:
            lookup.move_before(build.anchor)
        self._restate_integers()
        for value, shape in region.outputs.items():
            inside = {each for node in region.nodes for each in nested(node)}
            users = [user for user in value.users if user not in inside]
            arguments = shape.index((BATCH,)), self.is_split, rows, start, self.part[BATCH], batch
            value.replace_uses(group_loop.group_result(after, value, *arguments), users)

    def _next_group(self, build: Builder, seed: Value) -> tuple[Value, Value | None, dict[Size, Value]]:
        """The index of the group's first sample, its samples if they are sorted, and its sizes."""
        batch, length = self.whole[BATCH], self.whole[LENGTH]
        if not self.region.trims:
            start = group_loop.first_sample(build)
            count = build.inline(_even_share, self.is_split, seed, start, batch, self.capacity)
            return start, None, {BATCH: count, LENGTH: length}

        def sort(build: Builder) -> Value:
            return build.inline(_longest_first, extents(build, self.region.facts.padding, batch, length))

        ranking = build.choose(
            self.is_split, sort, lambda build: build.value(torch.zeros(1, dtype=torch.int64))
        )
        start = group_loop.first_sample(build)
        group = build.inline(
            _longest_left, self.is_split, seed, ranking, start, length, self.capacity, self.spare_rows
        )
        rows, count, trimmed = build.node(
            "prim::TupleUnpack", [group], [types.TENSOR, types.INT, types.INT]
        ).outputs
        return start, rows, {BATCH: count, LENGTH: trimmed}

    def _cut(self, build: Builder, given: Input, uses: list[Use], start: Value, rows: Value | None) -> None:
        """Let the nodes read the group's part of a tensor from outside."""
        if not given.axes(BATCH) and not (self.region.trims and given.axes(LENGTH)):
            return

        def cut(build: Builder) -> Value:
            x = given.value
            for axis in given.axes(LENGTH) if self.region.trims else ():
                x = build.inline(_trimmed, x, axis, self.part[LENGTH], self.whole[LENGTH])
            for axis in given.axes(BATCH):
                x = build.inline(_samples, x, axis, rows, start, self.part[BATCH], self.whole[BATCH])
            return x

        part = build.choose(self.is_split, cut, lambda _: given.value)
        for user, operand in uses:
            # A branch may have passed the tensor on. It might give another if the assumptions fail.
            new = part if operand is given.value else either(Builder(user), self.is_split, part, operand)
            user.set_inputs([new if value is operand else value for value in user.inputs])

    def _restate_integers(self) -> None:
        edits = self.region.facts.edits
        for (node, value), powers in edits.numbers.items():
            value.replace_uses(self._scaled(Builder(node), value, powers), [node])
        lists: dict[tuple[Node, Value], list[Value]] = {}
        done: dict[tuple[object, ...], Value] = {}
        for (node, listed, index), powers in edits.sizes.items():
            items = lists.setdefault((node, listed), list(listed.node.inputs))
            key = node.block, items[index], *powers
            if key not in done:
                done[key] = self._scaled(Builder(node), items[index], powers)
            items[index] = done[key]
        for (node, listed), items in lists.items():
            listed.replace_uses(Builder(node).value(items), [node])

    def _scaled(self, build: Builder, integer: Value, powers: dict[Size, int]) -> Value:
        """An integer times these powers of the part's sizes over the whole's, if the batch is split."""

        def scale(build: Builder) -> Value:
            scaled = integer
            for size, power in powers.items():
                old, new = (self.whole[size], self.part[size])[:: 1 if power > 0 else -1]
                for _ in range(abs(power)):
                    scaled = build.op("aten::mul.int", build.op("aten::floordiv.int", scaled, old), new)
            return scaled

        return build.choose(self.is_split, scale, lambda _: integer)


def _may_be_padded(batch: int, length: int, spare_rows: int, round_length: int) -> bool:
    return batch * length > spare_rows and (batch > 1 or length % round_length == 0)


def _exceeds(seed: Tensor, batch: int, capacity: int) -> bool:
    return batch > 1 and seed.numel() > capacity


def _even_share(is_split: bool, seed: Tensor, start: int, batch: int, capacity: int) -> int:
    """The number of samples in a group, of the fewest groups that are within the capacity."""
    count = 1
    if is_split:
        most = max(capacity // (seed.numel() // batch), 1)
        groups = (batch + most - 1) // most
        count = int(torch.full([], (batch + groups - 1) // groups).clamp_max(batch - start))
        group_loop.require_members(count)
    return count


def _longest_first(extents: Tensor) -> Tensor:
    ordered, samples = extents.sort(stable=True, descending=True)
    return torch.stack([ordered, samples])


def _longest_left(
    is_split: bool, seed: Tensor, ranking: Tensor, start: int, length: int, capacity: int, spare_rows: int
) -> tuple[Tensor, int, int]:
    """The group's samples, their number and its length. It ends before its padding outweighs another trip."""
    rows, count = ranking, 1
    if is_split:
        extents = ranking[0]
        longest = extents.narrow(0, start, 1)
        fitting = ((longest - extents).clamp_min(0).cumsum(0) <= spare_rows).sum() - start
        most = capacity // (seed.numel() // (extents.size(0) * length))
        count = int(torch.minimum(fitting, (torch.full([], most) // longest).clamp_min(1)))
        length = int(longest)
        group_loop.require_members(count)
        group_loop.require_members(length)
        rows = ranking[1].narrow(0, start, count)
    return rows, count, length


def _trimmed(x: Tensor, axis: int, length: int, whole: int) -> Tensor:
    return x.narrow(axis, 0, length) if x.dim() >= -axis and x.size(axis) == whole else x


def _samples(x: Tensor, axis: int, rows: Tensor | None, start: int, count: int, whole: int) -> Tensor:
    if x.dim() >= -axis and x.size(axis) == whole:
        x = x.narrow(axis, start, count) if rows is None else x.index_select(axis, rows)
    return x
