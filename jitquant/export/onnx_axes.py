"""Finds which axes of a model's inputs may have any size in its ONNX file.

The samples often have one shape, so others are made from them. An axis is free if the model takes another
size there, and the exporter has not baked the samples' size in. That is tried on the float graph, where
no rounding can hide a fault or pass for one.
"""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..passes.errors import CalibrationError, ModelError, VerificationError
from ..passes.notices import notify
from ..runtime.calls import Call
from .onnx_check import CannotRun, Case, Reference, Session, check_unrounded
from .onnx_conversion import Axis
from .onnx_interface import Feed, feed_of


@dataclass(frozen=True)
class _Group:
    """Axes that change together, as a mask's and its tokens' do, and cases that give them other sizes."""

    axes: frozenset[Axis]
    cases: list[Case]


@dataclass(frozen=True)
class Freedom:
    """The free ``axes``, the ``cases`` that were made to try them, and the float graph that has passed."""

    axes: frozenset[Axis]
    cases: list[Case]
    float_graph: Session | None


def find_freedom(
    reference: Reference, trials: Sequence[Call], float_graph: Callable[[Collection[Axis]], Session]
) -> Freedom:
    """``float_graph`` gives the unrounded model in ONNX Runtime, with some axes free."""
    feeds = [feed_of(reference.rounded, call) for call in trials]
    sizes = {(name, axis): size for name, x in feeds[0].items() for axis, size in enumerate(x.shape)}
    varying = {axis for axis, size in sizes.items() if any(_size(feed, axis) != size for feed in feeds)}
    usual = varying | {axis for axis in sizes if axis[1] == 0}
    groups = _Resizer(reference, trials[0], feeds).groups(sizes)
    # The model takes no other size on these, so nothing can show the file to be wrong there.
    untried = usual.difference(*(group.axes for group in groups if group.axes <= usual))

    def attempt(wanted: list[_Group]) -> Freedom | None:
        axes = frozenset(untried.union(varying, *(group.axes for group in wanted)))
        try:
            session = float_graph(axes)
            cases = [case for group in wanted for case in _passed(session, group, group.axes <= usual)]
        except (ModelError, VerificationError):
            return None
        return Freedom(axes, cases, session)

    if (freedom := attempt(groups)) is not None:
        return freedom
    if (freedom := attempt([])) is None:
        # The fault is not the axes', and the file's own check will name it.
        return Freedom(frozenset(usual), [], None)
    kept: list[_Group] = []
    for group in groups:
        if (wider := attempt([*kept, group])) is not None:
            freedom, kept = wider, [*kept, group]
        elif group.axes <= usual:
            _report_baked_size(group.axes, varying)
    return freedom


def _size(feed: Feed, axis: Axis) -> int:
    name, number = axis
    return feed[name].size(number)


def _passed(session: Session, group: _Group, may_refuse_all: bool) -> list[Case]:
    """The cases that the graph runs. It may refuse some sizes, but must never be wrong at one."""
    passed = []
    for case in group.cases:
        try:
            check_unrounded(session, case)
            passed.append(case)
        except CannotRun:
            if case is group.cases[0] and not may_refuse_all:
                raise
    return passed


def _report_baked_size(axes: Collection[Axis], varying: Collection[Axis]) -> None:
    name, number = min(axes)
    fault = f"Torch's ONNX exporter gets this model wrong at other sizes of axis {number} of {name}"
    if any(axis in varying for axis in axes):
        raise VerificationError(f"{fault}, so nothing was written. Give samples that have one size there.")
    notify(f"{fault}, so the file takes only the samples' size there.")


class _Resizer:
    """Makes cases of other shapes from the first sample."""

    def __init__(self, reference: Reference, example: Call, feeds: Sequence[Feed]) -> None:
        self.reference, self.example, self.feeds = reference, example, feeds

    def groups(self, sizes: dict[Axis, int]) -> list[_Group]:
        """The groups of axes that the model lets change."""
        alike: dict[int, list[Axis]] = defaultdict(list)
        for axis, size in sizes.items():
            alike[size].append(axis)
        groups: list[_Group] = []
        for size, axes in alike.items():
            for candidate in dict.fromkeys(_groupings(axes) if size else ()):
                is_new = all(candidate.isdisjoint(group.axes) for group in groups)
                if is_new and (cases := self.cases(candidate, size)):
                    groups.append(_Group(candidate, cases))
        return groups

    def cases(self, axes: Collection[Axis], size: int) -> list[Case]:
        """A case at a far size and those at awkward ones, or none if the model takes no far size.

        Other sizes prove little: 1 broadcasts, and a stride may swallow one element more or less.
        """
        far = [size // 2, 2 * size] if size >= 4 else [size + 2, 2 * size]
        first = next(filter(None, (self.case(axes, new) for new in far)), None)
        if first is None:
            return []
        awkward = {1, size + 1} - {size, *far}
        return [first, *filter(None, (self.case(axes, new) for new in sorted(awkward)))]

    def case(self, axes: Collection[Axis], size: int) -> Case | None:
        resized = {id(x): self.resized(name, axes, size) for name, x in self.feeds[0].items()}
        args = tree_map_only(Tensor, lambda x: resized[id(x)], self.example.args)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return self.reference.case(Call("forward", args, {}))
        except CalibrationError:
            return None

    def resized(self, name: str, axes: Collection[Axis], size: int) -> Tensor:
        x = self.feeds[0][name]
        if (name, 0) in axes and x.dim() > 1:
            # With equal rows, a graph that mixed them up would pass.
            x = torch.cat([feed[name] for feed in self.feeds if feed[name].shape[1:] == x.shape[1:]])
        for axis in (axis for owner, axis in axes if owner == name):
            # The order is kept, so that padding stays at its end and offsets still rise.
            x = x.index_select(axis, torch.arange(size) * x.size(axis) // size)
        return x


def _groupings(axes: Sequence[Axis]) -> Iterator[frozenset[Axis]]:
    """The ways in which axes of one size may belong together, the likeliest first."""
    for _, same_place in itertools.groupby(sorted(axes, key=lambda axis: axis[1]), lambda axis: axis[1]):
        yield frozenset(same_place)
    yield from (frozenset({axis}) for axis in axes)
    yield frozenset(axes)
