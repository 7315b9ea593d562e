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

_IMAGE_RANK = 4


@dataclass(frozen=True)
class _Group:
    """Axes that change together, as a mask's and its tokens' do, and cases that give them other sizes."""

    axes: frozenset[Axis]
    cases: list[Case]


@dataclass(frozen=True)
class Freedom:
    """The free ``axes``, the made-up ``cases`` that have passed, and the float graph that ran them.

    ``doubts`` are the groups of axes on which it was right at some sizes and wrong at others.
    """

    axes: frozenset[Axis]
    cases: list[Case]
    float_graph: Session | None
    doubts: Sequence[frozenset[Axis]] = ()


def find_freedom(
    reference: Reference, trials: Sequence[Call], float_graph: Callable[[Collection[Axis]], Session]
) -> Freedom:
    """``float_graph`` gives the unrounded model in ONNX Runtime, with some axes free."""
    feeds = [feed_of(reference.rounded, call) for call in trials]
    sizes = {(name, axis): size for name, x in feeds[0].items() for axis, size in enumerate(x.shape)}
    varying = {axis for axis, size in sizes.items() if any(_size(feed, axis) != size for feed in feeds)}
    # Callers count on these, so they are fixed only where the graph is plainly wrong.
    expected = varying | {axis for axis in sizes if axis[1] == 0}
    # Servers read from the file what size to make an image.
    candidates = {a: size for a, size in sizes.items() if a in expected or feeds[0][a[0]].dim() < _IMAGE_RANK}
    groups = _Resizer(reference, trials[0], feeds).groups(candidates)
    untried = expected.difference(*(group.axes for group in groups if group.axes <= expected))

    def attempt(wanted: list[_Group]) -> Freedom | None:
        axes = frozenset(untried.union(varying, *(group.axes for group in wanted)))
        try:
            session = float_graph(axes)
        except (ModelError, CannotRun):
            return None
        return _tried(session, axes, wanted, expected)

    freedom = attempt(groups)
    if freedom is None:
        freedom = attempt([])
        if freedom is None:
            # The fault is not the axes', and the file's own check will name it.
            return Freedom(frozenset(expected), [], None)
        kept: list[_Group] = []
        for group in groups:
            if (wider := attempt([*kept, group])) is not None:
                freedom, kept = wider, [*kept, group]
            elif group.axes <= expected:
                _report_baked_size(group.axes, varying)
    for axes in freedom.doubts:
        notify(f"{_fault(axes)}, at least on some inputs that were made from the samples. Try it on yours.")
    return freedom


def _size(feed: Feed, axis: Axis) -> int:
    name, number = axis
    return feed[name].size(number)


def _tried(
    session: Session, axes: frozenset[Axis], groups: Sequence[_Group], expected: set[Axis]
) -> Freedom | None:
    """The graph's record on the groups' cases, or None if one of the groups cannot be free."""
    cases: list[Case] = []
    doubts = []
    for group in groups:
        verdicts = [_is_right(session, case) for case in group.cases]
        if group.axes <= expected:
            if False in verdicts and True not in verdicts:
                return None
        elif False in verdicts or verdicts[0] is None:
            return None
        if False in verdicts:
            doubts.append(group.axes)
        cases += itertools.compress(group.cases, verdicts)
    return Freedom(axes, cases, session, doubts)


def _is_right(session: Session, case: Case) -> bool | None:
    """None if the graph refuses the case, which misleads nobody."""
    try:
        check_unrounded(session, case)
    except CannotRun:
        return None
    except VerificationError:
        return False
    return True


def _fault(axes: Collection[Axis]) -> str:
    name, number = min(axes)
    return f"Torch's ONNX exporter gets this model wrong at other sizes of axis {number} of {name}"


def _report_baked_size(axes: Collection[Axis], varying: Collection[Axis]) -> None:
    if any(axis in varying for axis in axes):
        raise VerificationError(f"{_fault(axes)}, so nothing was written. Give samples of one size there.")
    notify(f"{_fault(axes)}, so the file takes only the samples' size there.")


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
