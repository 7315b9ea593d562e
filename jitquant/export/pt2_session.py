"""Loads a ``.pt2`` file as a user would, and checks it."""

import copy
import io
from collections.abc import Sequence
from typing import Any

import torch
from torch.jit import ScriptModule

from ..metrics import thresholds
from ..passes.errors import last_line
from ..runtime import models
from ..runtime.calls import Call
from .check import CannotRun, Case, Reference, check

RUNTIME = "torch.export"

# The second call shows what the first has left in the state.
_CALLS_WITH_STATE = 2


def plain(data: Any) -> Any:
    """The data with plain tuples for named ones, which a process could load only with their classes."""
    if isinstance(data, dict):
        return {key: plain(item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return (list if isinstance(data, list) else tuple)(map(plain, data))
    return data


class StatefulReference(Reference):
    """Each case starts from the model's present state, and is made of several calls."""

    def run(self, model: ScriptModule, call: Call) -> Any:
        fresh = models.private_copy(model)
        return [Reference.run(self, fresh, call) for _ in range(_CALLS_WITH_STATE)]


class Session:
    """A loaded file.

    One on turbo's kernels has the bits of its ``reference``, unless a float op of torch's gets its operand in
    another layout, and so sums in another order.
    """

    def __init__(self, content: bytes, reference: Reference, is_turbo: bool) -> None:
        self._least = thresholds.FLOAT_ROUNDING if is_turbo else thresholds.SAME_MODEL
        self._reference = reference
        try:
            self._module = torch.export.load(io.BytesIO(content)).module()
        except Exception as error:
            raise CannotRun(
                f"torch.export cannot load the file, so nothing was written: {last_line(error)}"
            ) from error
        has_state = isinstance(reference, StatefulReference)
        self._initial = [(buffer, buffer.clone()) for buffer in self._module.buffers() if has_state]

    def run(self, call: Call) -> Any:
        if not isinstance(self._reference, StatefulReference):
            return self._run_once(call)
        for buffer, initial in self._initial:
            buffer.copy_(initial)
        return [copy.deepcopy(self._run_once(call.copy())) for _ in range(_CALLS_WITH_STATE)]

    def _run_once(self, call: Call) -> Any:
        with torch.no_grad():
            return self._module(*plain(call.args), **plain(call.kwargs))

    def check_samples(self, cases: Sequence[Case]) -> float | None:
        try:
            return self._check(cases)
        except CannotRun as error:
            raise CannotRun(
                f"{str(error).rstrip('.')}. A .pt2 file fixes each argument that is no tensor, and "
                "each size that a loop counts, so give samples that agree in those."
            ) from error.__cause__

    def check_other_shapes(self, samples: Sequence[Case], cases: Sequence[Case]) -> list[Case]:
        """The cases that the file refuses, which is safe. It raises if the file gets one wrong."""
        refused = []
        for case in cases:
            try:
                self._check([case], samples)
            except CannotRun:
                refused.append(case)
        return refused

    def _check(self, cases: Sequence[Case], typical: Sequence[Case] = ()) -> float | None:
        return check(RUNTIME, self.run, cases, self._least, typical)
