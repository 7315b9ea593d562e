"""Finds which axes of a model's inputs may have any size in its ONNX file.

The samples often have one shape, so others are made from them. An axis is free if the model takes other
sizes there, and the exported graph is wrong at none of them. Every other axis is fixed, so that ONNX Runtime
refuses the sizes that were not checked. Sizes are tried on the float graph, where no rounding can hide a
fault or pass for one.
"""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..passes.errors import CalibrationError, ModelError, VerificationError
from ..passes.notices import notify
from ..runtime.calls import Call
from .isolation import Worker, WorkerError
from .onnx_check import CannotRun, Case, Reference, Session, check_unrounded
from .onnx_conversion import Axis
from .onnx_interface import Feed, feed_of

_IMAGE_RANK = 4
# A longer axis is doubled only if it cannot be halved, as attention would take four times the memory.
_LONGEST_DOUBLED = 256
_MOST_AXES_TO_COMBINE = 8


@dataclass(frozen=True)
class _Group:
    """Axes that change together, as a mask's and its tokens' do, and cases that give them other sizes."""

    axes: frozenset[Axis]
    cases: list[Case]


@dataclass(frozen=True)
class Freedom:
    """The free ``axes``, the made-up ``cases`` that have passed, and the float graph that ran them."""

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
    # Callers count on these, and are told if one has to be fixed.
    expected = varying | {axis for axis in sizes if axis[1] == 0}
    # Servers read from the file what size to make an image.
    candidates = {a: size for a, size in sizes.items() if a in expected or feeds[0][a[0]].dim() < _IMAGE_RANK}
    groups = _Resizer(reference, trials[0], feeds).groups(candidates, expected)

    def attempt(wanted: list[_Group]) -> Freedom | None:
        axes = frozenset(varying.union(*(group.axes for group in wanted)))
        try:
            session = float_graph(axes)
        except (ModelError, CannotRun):
            return None
        return _tried(session, axes, wanted, varying)

    if (freedom := attempt(groups)) is not None:
        return freedom
    if (freedom := attempt([])) is None:
        # The fault is not the axes', and the file's own check will name it.
        return Freedom(frozenset(varying), [], None)
    kept: list[_Group] = []
    for group in groups:
        if (wider := attempt([*kept, group])) is not None:
            freedom, kept = wider, [*kept, group]
        elif not group.axes.isdisjoint(expected):
            _report_baked_size(group.axes & expected, varying)
    return freedom


def _size(feed: Feed, axis: Axis) -> int:
    name, number = axis
    return feed[name].size(number)


def _tried(
    session: Session, axes: frozenset[Axis], groups: Sequence[_Group], varying: set[Axis]
) -> Freedom | None:
    """The graph's record on the groups' cases, or None if one of the groups cannot be free."""
    cases: list[Case] = []
    for group in groups:
        verdicts = [_is_right(session, case) for case in group.cases]
        if False in verdicts or (verdicts[0] is None and not group.axes <= varying):
            return None
        cases += itertools.compress(group.cases, verdicts)
    return Freedom(axes, cases, session)


def _is_right(session: Session, case: Case) -> bool | None:
    """None if the graph refuses the case, which misleads nobody."""
    try:
        check_unrounded(session, case)
    except CannotRun:
        return None
    except VerificationError:
        return False
    return True


def _report_baked_size(axes: Collection[Axis], varying: Collection[Axis]) -> None:
    name, number = min(axes)
    fault = f"Torch's ONNX exporter gets this model wrong at other sizes of axis {number} of {name}"
    if any(axis in varying for axis in axes):
        raise VerificationError(f"{fault}, so nothing was written. Give samples of one size there.")
    notify(f"{fault}, so the file takes only the samples' size there.")


class _Resizer:
    """Makes cases of other shapes from the first sample."""

    def __init__(self, reference: Reference, example: Call, feeds: Sequence[Feed]) -> None:
        self._make_case = partial(_resized_case, reference, example, feeds)
        # Some of torch's kernels crash on input that they should refuse, as on a bag with no last offset.
        self._worker = Worker(self._make_case)

    def groups(self, sizes: dict[Axis, int], expected: set[Axis]) -> list[_Group]:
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
        # Those that are left may change in proportion, as a batch and its flattened rows do.
        rest = frozenset(expected.difference(*(group.axes for group in groups)))
        if len({sizes[axis] for axis in rest}) > 1:
            scaled = (self.case({axis: factor * sizes[axis] for axis in rest}) for factor in (2, 3))
            if cases := list(filter(None, scaled)):
                groups.append(_Group(rest, cases))
        return groups

    def cases(self, axes: Collection[Axis], size: int) -> list[Case]:
        """Cases at far sizes and then at awkward ones, or none if the model takes no far size.

        Other sizes prove little: 1 broadcasts, and a stride may swallow one element more or less.
        """
        far = [size // 2, 2 * size] if size >= 4 else [size + 2, 2 * size]
        taken = filter(None, (self.case(dict.fromkeys(axes, new)) for new in dict.fromkeys(far)))
        cases = list(itertools.islice(taken, 1 if size > _LONGEST_DOUBLED else None))
        awkward = sorted({1, size + 1} - {size, *far}) if cases else []
        return [*cases, *filter(None, (self.case(dict.fromkeys(axes, new)) for new in awkward))]

    def case(self, sizes: Mapping[Axis, int]) -> Case | None:
        try:
            case: Case | None = self._worker(sizes)
        except WorkerError:
            self._worker = Worker(self._make_case)
            return None
        return case


def _resized_case(
    reference: Reference, example: Call, feeds: Sequence[Feed], sizes: Mapping[Axis, int]
) -> Case | None:
    resized = {id(x): _resized(feeds, name, sizes) for name, x in feeds[0].items()}
    args = tree_map_only(Tensor, lambda x: resized[id(x)], example.args)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return reference.case(Call("forward", args, {}))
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
    if len(axes) <= _MOST_AXES_TO_COMBINE:
        # A recurrent layer's batch is the first axis of its input, and the second of each state.
        yield from (frozenset(some) for count in (2, 3) for some in itertools.combinations(axes, count))
