"""Makes calls of other shapes from the samples, and finds the axes along which a model takes other sizes.

The samples often have one shape, and a file must be right at every size that it takes.
"""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.jit import ScriptModule
from torch.utils._pytree import tree_map_only

from ..passes.errors import CalibrationError
from ..passes.ir.data import tensors_in
from ..runtime.calls import Call, signature_of
from .check import Case, Reference
from .isolation import Worker, WorkerError

# An input's name, and the number of one of its axes.
Axis = tuple[str, int]
Feed = dict[str, Tensor]
_Result = TypeVar("_Result")

_IMAGE_RANK = 4
_EXAMPLE_SIZE = 3
# A longer axis is doubled only if it cannot be halved, as attention would take four times the memory.
_MAX_DOUBLED = 256
_MAX_AXES_TO_COMBINE = 8


class AxisGroup(NamedTuple):
    """Axes that change together, as a mask's and its tokens' do, and cases that give them other sizes."""

    axes: frozenset[Axis]
    cases: list[Case]


def widest(
    groups: Sequence[AxisGroup], attempt: Callable[[list[AxisGroup]], _Result | None]
) -> tuple[_Result | None, list[AxisGroup]]:
    """The result of ``attempt`` with as many dynamic groups as it can take, and the groups that it cannot.

    The result is None if it fails even with no group.
    """
    if (result := attempt(list(groups))) is not None or not groups or (result := attempt([])) is None:
        return result, []
    kept, dropped = list[AxisGroup](), list[AxisGroup]()
    for group in groups:
        if len(kept) + 1 < len(groups) and (wider := attempt([*kept, group])) is not None:
            result, kept = wider, [*kept, group]
        else:
            dropped.append(group)
    return result, dropped


def named_tensors(model: ScriptModule, call: Call) -> Feed:
    """A call's tensors, by argument. Defaults are left out. Those in a container are numbered."""
    named: Feed = {}
    given = zip(signature_of(model, "forward").positions, call.args, strict=False)
    for name, value in (*given, *call.kwargs.items()):
        numbered = ((f"{name}_{index}", tensor) for index, tensor in enumerate(tensors_in(value)))
        named.update([(name, value)] if isinstance(value, Tensor) else numbered)
    return named


def check_ranks(feeds: Sequence[Feed]) -> None:
    for name, first in feeds[0].items():
        if any(name not in feed or feed[name].dim() != first.dim() for feed in feeds):
            raise CalibrationError(
                f"An input of the file has one rank, and that of {name} differs among the samples. If it has "
                "a default, give it in every sample or in none."
            )


class Resizer:
    """Makes cases of other shapes from the first sample, whose axes have these ``sizes``.

    The samples differ along the ``varying`` axes. Users expect those and the batch to be dynamic.
    """

    def __init__(self, reference: Reference, trials: Sequence[Call]) -> None:
        self._reference, self._example = reference, trials[0]
        self._feeds = feeds = [named_tensors(reference.model, call) for call in trials]
        check_ranks(feeds)
        self.sizes = {(name, axis): size for name, x in feeds[0].items() for axis, size in enumerate(x.shape)}
        self.varying = {(name, i) for name, i in self.sizes if len({f[name].size(i) for f in feeds}) > 1}
        self.expected = self.varying | {axis for axis in self.sizes if axis[1] == 0}
        # Some of torch's kernels crash on input that they should refuse, as on a bag with no last offset.
        self._worker = Worker(self._make_case)

    def is_of_an_image(self, axis: Axis) -> bool:
        return self._feeds[0][axis[0]].dim() >= _IMAGE_RANK and axis not in self.expected

    def groups(self, candidates: Collection[Axis]) -> list[AxisGroup]:
        """The groups of these axes that the model lets change."""
        sizes, expected = {axis: self.sizes[axis] for axis in candidates}, self.expected
        alike: dict[int, list[Axis]] = defaultdict(list)
        for axis, size in sizes.items():
            alike[size].append(axis)
        groups: list[AxisGroup] = []
        for size, axes in alike.items():
            for candidate in dict.fromkeys(_groupings(axes) if size else ()):
                is_new = all(candidate.isdisjoint(group.axes) for group in groups)
                if is_new and (cases := self.cases(candidate, size)):
                    groups.append(AxisGroup(candidate, cases))
        # Those that are left may change in proportion, as a batch and its flattened rows do.
        rest = frozenset(expected.difference(*(group.axes for group in groups)))
        if len({sizes[axis] for axis in rest}) > 1:
            scaled = (self.case({axis: factor * sizes[axis] for axis in rest}) for factor in (2, 3))
            if cases := list(filter(None, scaled)):
                groups.append(AxisGroup(rest, cases))
        return groups

    def example(self, groups: Sequence[AxisGroup]) -> Call:
        """The first sample, enlarged where a dynamic axis has size 1, which would pass for broadcasting."""
        sizes = {axis: _EXAMPLE_SIZE for axis in self.varying if self.sizes[axis] == 1}
        for group in (group for group in groups if any(self.sizes[axis] == 1 for axis in group.axes)):
            feed = named_tensors(self._reference.model, group.cases[0].call)
            sizes |= {(name, axis): feed[name].size(axis) for name, axis in group.axes}
        case = self.case(sizes) if sizes else None
        return self._example if case is None else case.call

    def other_cases(self, groups: Sequence[AxisGroup]) -> list[Case]:
        """The cases of these groups, and one in which all their axes have size 1."""
        least = self.case({axis: 1 for group in groups for axis in group.axes}) if len(groups) > 1 else None
        return [*(case for group in groups for case in group.cases), *filter(None, [least])]

    def cases(self, axes: Collection[Axis], size: int) -> list[Case]:
        """Cases at very different sizes, then at edge sizes. Empty if the model takes none of the former.

        Edge sizes alone prove little: 1 broadcasts, and a stride may swallow one element more or less.
        """
        far = [size // 2, 2 * size] if size >= 4 else [size + 2, 2 * size]
        taken = filter(None, (self.case(dict.fromkeys(axes, new)) for new in dict.fromkeys(far)))
        cases = list(itertools.islice(taken, 1 if size > _MAX_DOUBLED else None))
        edges = sorted({1, size + 1} - {size, *far}) if cases else []
        at_edges = {new: self.case(dict.fromkeys(axes, new)) for new in edges}
        if cases and size > 1 and 1 in edges and at_edges[1] is None:
            at_edges[1] = self._smallest(axes, size)
        return [*cases, *filter(None, at_edges.values())]

    def _smallest(self, axes: Collection[Axis], size: int) -> Case | None:
        """The case at the least size under this one, for a model that refuses all sizes below some limit."""
        refused, taken, smallest = 1, size, None
        while taken - refused > 1:
            middle = (refused + taken) // 2
            if (case := self.case(dict.fromkeys(axes, middle))) is None:
                refused = middle
            else:
                taken, smallest = middle, case
        return smallest

    def case(self, sizes: Mapping[Axis, int]) -> Case | None:
        """The first sample with these sizes, or None if the model does not take it."""
        try:
            case: Case | None = self._worker(sizes)
        except WorkerError:
            self._worker = Worker(self._make_case)
            return None
        return case

    def _make_case(self, sizes: Mapping[Axis, int]) -> Case | None:
        resized = {id(x): _resized(self._feeds, name, sizes) for name, x in self._feeds[0].items()}
        given = self._example.args, self._example.kwargs
        args, kwargs = tree_map_only(Tensor, lambda x: resized[id(x)], given)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return self._reference.case(Call("forward", args, kwargs))
        except CalibrationError:
            return None


def _resized(feeds: Sequence[Feed], name: str, sizes: Mapping[Axis, int]) -> Tensor:
    x = feeds[0][name]
    if (name, 0) in sizes and x.dim() > 1:
        # With equal rows, a graph that mixed them up would pass.
        x = torch.cat([feed[name] for feed in feeds if feed[name].shape[1:] == x.shape[1:]])
    for (owner, axis), size in sizes.items():
        if owner == name:
            # The order is kept, so that padding stays at its end and offsets still rise.
            x = x.index_select(axis, torch.arange(size) * x.size(axis) // size)
    return x


def _groupings(axes: Sequence[Axis]) -> Iterator[frozenset[Axis]]:
    """The ways in which axes of one size may belong together, the likeliest first."""
    for _, same_place in itertools.groupby(sorted(axes, key=lambda axis: axis[1]), lambda axis: axis[1]):
        yield frozenset(same_place)
    yield from (frozenset({axis}) for axis in axes)
    yield frozenset(axes)
    if len(axes) <= _MAX_AXES_TO_COMBINE:
        # A recurrent layer's batch is the first axis of its input, and the second of each state.
        yield from (frozenset(some) for count in (2, 3) for some in itertools.combinations(axes, count))
