"""Finds which axes of a model's inputs may have any size in its ONNX file.

An axis is dynamic if the model accepts other sizes along it, and the ONNX graph matches the model at those
sizes. Every other axis is fixed, so that ONNX Runtime refuses unchecked sizes. Sizes are tried on the float
graph, where quantization noise can neither hide a fault nor pass for one.
"""

import itertools
from collections.abc import Callable, Collection
from typing import NamedTuple

from ..passes.errors import ModelError, VerificationError
from ..passes.notices import notify
from .check import CannotRun, Case
from .onnx_session import Session
from .other_shapes import Axis, AxisGroup, Resizer, widest


class DynamicAxes(NamedTuple):
    """The dynamic ``axes``, the resized ``cases`` that passed, and the float graph that ran them."""

    axes: frozenset[Axis]
    cases: list[Case]
    float_graph: Session | None


def find_dynamic_axes(resizer: Resizer, float_graph: Callable[[Collection[Axis]], Session]) -> DynamicAxes:
    """``float_graph`` loads the model in ONNX Runtime, with float activations and the given dynamic axes."""
    varying, expected = resizer.varying, resizer.expected
    # An image's axes stay fixed, as servers read from the file what size to make an image.
    groups = resizer.groups([axis for axis in resizer.sizes if not resizer.is_of_an_image(axis)])

    def attempt(wanted: list[AxisGroup]) -> DynamicAxes | None:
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

    dynamic, dropped = widest(groups, attempt)
    for group in dropped:
        if not group.axes.isdisjoint(expected):
            _report_baked_size(group.axes & expected, varying)
    # If no attempt works, the axes are not the cause, and the final check of the file will report it.
    return dynamic or DynamicAxes(frozenset(varying), [], None)


def _is_right(session: Session, case: Case) -> bool | None:
    """Whether the float graph matches torch. None if it refuses the case, which is safe."""
    try:
        session.check([Case(case.call, case.weight_only, case.weight_only)])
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
