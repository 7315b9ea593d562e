"""Finds which axes of a model's inputs may have any size in its ONNX file.

The samples often have one shape, so other shapes are made from them. An axis is dynamic if the model accepts
other sizes along it, and the ONNX graph matches the model at those sizes. Every other axis is fixed, so that
ONNX Runtime refuses unchecked sizes. Sizes are tried on the float graph, where quantization noise can neither
hide a fault nor pass for one.
"""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..passes.errors import CalibrationError, ModelError, VerificationError
from ..passes.notices import notify
from ..runtime.calls import Call
from .isolation import Worker, WorkerError
from .onnx_check import CannotRun, Case, Reference, Session, check
from .onnx_conversion import Axis
from .onnx_interface import Feed, feed_of

_IMAGE_RANK = 4
# A longer axis is doubled only if it cannot be halved, as attention would take four times the memory.
_MAX_DOUBLED = 256
_MAX_AXES_TO_COMBINE = 8


class _AxisGroup(NamedTuple):
    """Axes that change together, as a mask's and its tokens' do, and cases that give them other sizes."""

    axes: frozenset[Axis]
    cases: list[Case]


class DynamicAxes(NamedTuple):
    """The dynamic ``axes``, the resized ``cases`` that passed, and the float graph that ran them."""

    axes: frozenset[Axis]
    cases: list[Case]
    float_graph: Session | None


def find_dynamic_axes(
    reference: Reference, trials: Sequence[Call], float_graph: Callable[[Collection[Axis]], Session]
) -> DynamicAxes:
    """``float_graph`` loads the model in ONNX Runtime, with float activations and the given dynamic axes."""
    feeds = [feed_of(reference.quantized, call) for call in trials]
    sizes = {(name, axis): size for name, x in feeds[0].items() for axis, size in enumerate(x.shape)}
    varying = {(name, i) for (name, i), size in sizes.items() if any(f[name].size(i) != size for f in feeds)}
    # Users expect these to be dynamic, and are told if one has to be fixed.
    expected = varying | {axis for axis in sizes if axis[1] == 0}
    # An image's axes stay fixed, as servers read from the file what size to make an image.
    candidates = {a: size for a, size in sizes.items() if a in expected or feeds[0][a[0]].dim() < _IMAGE_RANK}
    groups = _Resizer(reference, trials[0], feeds).groups(candidates, expected)

    def attempt(wanted: list[_AxisGroup]) -> DynamicAxes | None:
        axes = frozenset(varying.union(*(group.axes for group in wanted)))
        try:
            session = float_graph(axes)
        except (ModelError, CannotRun):
            return None
        cases: list[Case] = []
        for group in wanted:
            verdicts = [_is_right(session, case) for case in group.cases]
            if False in verdicts or (verdicts[0] is None and not group.axes <= varying):
                return None
            cases += itertools.compress(group.cases, verdicts)
        return DynamicAxes(axes, cases, session)

    if (dynamic := attempt(groups)) is not None:
        return dynamic
    if (dynamic := attempt([])) is None:
        # The axes are not the cause, and the final check of the file will report it.
        return DynamicAxes(frozenset(varying), [], None)
    kept: list[_AxisGroup] = []
    for group in groups:
        if (wider := attempt([*kept, group])) is not None:
            dynamic, kept = wider, [*kept, group]
        elif not group.axes.isdisjoint(expected):
            _report_baked_size(group.axes & expected, varying)
    return dynamic


def _is_right(session: Session, case: Case) -> bool | None:
    """Whether the float graph matches torch. None if it refuses the case, which is safe."""
    try:
        check(session, [Case(case.feed, case.weight_only, case.weight_only)])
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
        self._reference, self._example, self._feeds = reference, example, feeds
        # Some of torch's kernels crash on input that they should refuse, as on a bag with no last offset.
        self._worker = Worker(self._make_case)

    def groups(self, sizes: dict[Axis, int], expected: set[Axis]) -> list[_AxisGroup]:
        """The groups of axes that the model lets change."""
        alike: dict[int, list[Axis]] = defaultdict(list)
        for axis, size in sizes.items():
            alike[size].append(axis)
        groups: list[_AxisGroup] = []
        for size, axes in alike.items():
            for candidate in dict.fromkeys(_groupings(axes) if size else ()):
                is_new = all(candidate.isdisjoint(group.axes) for group in groups)
                if is_new and (cases := self.cases(candidate, size)):
                    groups.append(_AxisGroup(candidate, cases))
        # Those that are left may change in proportion, as a batch and its flattened rows do.
        rest = frozenset(expected.difference(*(group.axes for group in groups)))
        if len({sizes[axis] for axis in rest}) > 1:
            scaled = (self.case({axis: factor * sizes[axis] for axis in rest}) for factor in (2, 3))
            if cases := list(filter(None, scaled)):
                groups.append(_AxisGroup(rest, cases))
        return groups

    def cases(self, axes: Collection[Axis], size: int) -> list[Case]:
        """Cases at very different sizes, then at edge sizes. Empty if the model takes none of the former.

        Edge sizes alone prove little: 1 broadcasts, and a stride may swallow one element more or less.
        """
        far = [size // 2, 2 * size] if size >= 4 else [size + 2, 2 * size]
        taken = filter(None, (self.case(dict.fromkeys(axes, new)) for new in dict.fromkeys(far)))
        cases = list(itertools.islice(taken, 1 if size > _MAX_DOUBLED else None))
        edges = sorted({1, size + 1} - {size, *far}) if cases else []
        return [*cases, *filter(None, (self.case(dict.fromkeys(axes, new)) for new in edges))]

    def case(self, sizes: Mapping[Axis, int]) -> Case | None:
        try:
            case: Case | None = self._worker(sizes)
        except WorkerError:
            self._worker = Worker(self._make_case)
            return None
        return case

    def _make_case(self, sizes: Mapping[Axis, int]) -> Case | None:
        resized = {id(x): _resized(self._feeds, name, sizes) for name, x in self._feeds[0].items()}
        args = tree_map_only(Tensor, lambda x: resized[id(x)], self._example.args)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return self._reference.case(Call("forward", args, {}))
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
