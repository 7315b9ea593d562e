"""Chooses the free axes of a ``.pte`` file, and checks the file along them.

ExecuTorch plans memory for the greatest sizes. So no axis is free beyond the largest sample's size, and a
free axis costs no memory. XNNPACK takes some ops only at fixed sizes, and then the axis stays fixed.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..passes import Program
from ..passes.errors import JitquantError, ModelError, VerificationError
from ..passes.pt2 import size_guards
from ..runtime.calls import Call, Inputs, calls
from . import executorch_guards, pt2
from .check import Case, Reference, check
from .executorch_session import RUNTIME, Lowered, Session
from .other_shapes import Axis, AxisGroup, Resizer, named_tensors, widest

# Free axes may move this share of all that the ops write from XNNPACK to ExecuTorch's own kernels.
_HARMLESS_SHARE = 0.01


class Checked(NamedTuple):
    lowered: Lowered
    shapes: dict[str, list[int | str]]
    sqnr: float | None


def checked_file(program: Program, reference: Reference, inputs: Inputs, files: Mapping[str, str]) -> Checked:
    """The file of a program that was rewritten for XNNPACK. Axes along which the samples differ are free."""
    search = _Search(program, reference, inputs, files)
    optional = [group for group in search.groups if not group.axes <= search.varying]
    checked, _ = widest(optional, search.if_harmless)
    if checked is None:
        raise search.failures[-1]
    return checked


class _Search:
    def __init__(
        self, program: Program, reference: Reference, inputs: Inputs, files: Mapping[str, str]
    ) -> None:
        self.program, self.model, self.files = program, reference.model, files
        trials = pt2.forward_calls(self.model, inputs)
        self.cases, self.resizer = list(map(reference.case, trials)), Resizer(reference, trials)
        seen: dict[Axis, set[int]] = defaultdict(set)
        for call in itertools.chain(trials, calls(self.model, inputs)):
            for axis, size in self.sizes(call).items():
                seen[axis].add(size)
        self.greatest = {axis: max(seen[axis]) for axis in self.resizer.sizes}
        self.varying = frozenset(axis for axis in self.greatest if len(seen[axis]) > 1)
        groups = self.resizer.groups(self.resizer.sizes)
        self.groups = [group for group in groups if all(self.greatest[axis] > 1 for axis in group.axes)]
        self.failures: list[JitquantError] = []

    def sizes(self, call: Call) -> dict[Axis, int]:
        tensors = named_tensors(self.model, call)
        return {(name, axis): size for name, x in tensors.items() for axis, size in enumerate(x.shape)}

    def if_harmless(self, groups: Sequence[AxisGroup]) -> Checked | None:
        """The file with these axes free too, unless XNNPACK then does less of the work."""
        if not groups:
            return self.narrowest
        wider = self.attempt(groups)
        if wider is None or wider.lowered.share_left <= _HARMLESS_SHARE or self.narrowest is None:
            return wider
        harm = wider.lowered.share_left - self.narrowest.lowered.share_left
        return wider if harm <= _HARMLESS_SHARE else None

    @functools.cached_property
    def narrowest(self) -> Checked | None:
        return self.attempt([])

    def attempt(self, groups: Sequence[AxisGroup]) -> Checked | None:
        axes = self.varying.union(*(group.axes for group in groups))
        try:
            return self.checked({axis: self.greatest[axis] for axis in axes})
        except (ModelError, VerificationError) as error:
            self.failures.append(error)
            return None

    def checked(self, free: Mapping[Axis, int]) -> Checked:
        largest = self.resizer.case(free) or self.cases[0]
        exported = pt2.export_with(self.program, self.model, largest.call, dict(free))
        size_guards.allow_special_sizes(exported)
        executorch_guards.check_size_guards(exported)
        executorch_guards.keep_value_guards(exported)
        _, shapes = pt2.sizes_of(exported, self.model, largest.call)
        session = Session(exported, self.files)
        sqnr = check(RUNTIME, session.run, self.cases)
        # The runtime refuses no smaller size, so the file must be right wherever the model runs.
        for case in [largest, *self.smaller_cases(free)] if free else ():
            check(RUNTIME, session.run, [case], typical=self.cases)
        return Checked(session.lowered, shapes, sqnr)

    def smaller_cases(self, free: Mapping[Axis, int]) -> list[Case]:
        cases = self.resizer.other_cases([group for group in self.groups if group.axes <= free.keys()])
        cases += filter(None, [self.resizer.case({axis: size - 1 for axis, size in free.items()})])
        return [
            case
            for case in cases
            if all(size <= self.greatest[axis] for axis, size in self.sizes(case.call).items())
        ]
