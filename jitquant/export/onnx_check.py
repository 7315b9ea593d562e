"""Runs an ONNX file in ONNX Runtime, and holds its results against torch's."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.jit import ScriptModule

from ..passes.errors import VerificationError
from ..passes.ir.data import tensors_in
from ..reports.outputs import OutputMeter
from ..runtime import models
from ..runtime.calls import Call, last_line
from ..runtime.extras import require
from .onnx_interface import Feed, feed_of

_CLOSE_SQNR = 40.0
# A runtime rounds biases too, and some values the other way. In a deep model that grows to a few times
# the noise that rounding the activations makes.
_MARGIN_DECIBELS = 10.0
_LEAST_EXACT_SHARE = 0.75


class CannotRun(VerificationError):
    """ONNX Runtime has refused a file or an input, which is less of a fault than a wrong result."""


class Session:
    """A file in ONNX Runtime. It has one thread, so that its timings do not depend on idle cores."""

    def __init__(self, content: bytes) -> None:
        runtime = require("onnxruntime", "onnx")
        options = runtime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        with _reporting_refusals():
            self._session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        self._inputs = [value.name for value in self._session.get_inputs()]

    def run(self, feed: Feed) -> list[Tensor]:
        with _reporting_refusals():
            arrays = self._session.run(None, {name: feed[name].numpy() for name in self._inputs})
        return [torch.from_numpy(np.asarray(array)) for array in arrays]


@contextlib.contextmanager
def _reporting_refusals() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise CannotRun(
            f"ONNX Runtime cannot run the export, so nothing was written: {last_line(error)}"
        ) from error


@dataclass(frozen=True)
class Case:
    """An input, with the reference graph's results and with those that round only the weights."""

    feed: Feed
    rounded: list[Tensor]
    unrounded: list[Tensor]


@dataclass(frozen=True)
class Reference:
    """The reference graph, and the same without the rounding of its activations."""

    rounded: ScriptModule
    unrounded: ScriptModule

    def case(self, call: Call) -> Case:
        rounded, unrounded = (
            list(tensors_in(models.run(model, call, "The model raised on a sample")))
            for model in (self.rounded, self.unrounded)
        )
        return Case(feed_of(self.rounded, call), rounded, unrounded)


def check(session: Session, cases: Sequence[Case]) -> float | None:
    """The SQNR of the file against the reference graph. It raises if rounding cannot explain so much."""
    meter, rounding = OutputMeter(), OutputMeter()
    for case in cases:
        meter.add("output", case.rounded, session.run(case.feed))
        rounding.add("output", case.rounded, case.unrounded)
    least = min(_CLOSE_SQNR, (rounding.sqnr or _CLOSE_SQNR) - _MARGIN_DECIBELS)
    if (
        meter.sqnr is not None and meter.sqnr < least
    ) or meter.exact_share < _LEAST_EXACT_SHARE * rounding.exact_share:
        raise VerificationError(
            f"ONNX Runtime gives other results than torch, so nothing was written: {meter.describe()}."
        )
    return meter.sqnr


def check_unrounded(session: Session, case: Case) -> None:
    """``check`` for a file that rounds no activations, and so must be close on each input."""
    check(session, [Case(case.feed, case.unrounded, case.unrounded)])
