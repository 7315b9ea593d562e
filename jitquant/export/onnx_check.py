"""Runs an ONNX file in ONNX Runtime, and compares its results with torch's."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.jit import ScriptModule

from ..metrics import thresholds
from ..passes.errors import VerificationError
from ..passes.ir.data import tensors_in
from ..reports.output_figures import OutputMeter
from ..runtime import models
from ..runtime.calls import Call
from ..runtime.extras import require
from .isolation import Worker, WorkerError
from .onnx_interface import Feed, feed_of

# ONNX Runtime quantizes biases too, and rounds some values the other way. In a deep model that grows to a
# few times the noise of quantizing the activations.
_MARGIN_DECIBELS = 10.0
_MIN_EXACT_SHARE = 0.75


class CannotRun(VerificationError):
    """ONNX Runtime has refused a file or an input, which is less of a fault than a wrong result."""


class Session:
    """A file in ONNX Runtime, in a process of its own. The graph that it runs is saved at ``optimized``."""

    def __init__(self, content: bytes, optimized: Path | None = None) -> None:
        runner = _Runner(require("onnxruntime", "onnx"), content)
        self._worker = Worker(lambda method, *args: method(runner, *args))
        self._ask(_Runner.load, str(optimized or ""))

    def run(self, feed: Feed) -> list[Tensor]:
        return list(map(torch.from_numpy, self._ask(_Runner.run, _arrays(feed))))

    def seconds(self, feed: Feed) -> float:
        """The time of one run, without that of passing its inputs and results between processes."""
        return float(self._ask(_Runner.seconds, _arrays(feed)))

    def _ask(self, method: Callable[..., Any], *args: Any) -> Any:
        try:
            return self._worker(method, *args)
        except WorkerError as error:
            raise CannotRun(f"ONNX Runtime cannot run the export, so nothing was written: {error}") from None


def _arrays(feed: Feed) -> dict[str, np.ndarray]:
    return {name: x.numpy(force=True) for name, x in feed.items()}


class _Runner:
    """The side of a ``Session`` that calls ONNX Runtime."""

    def __init__(self, runtime: Any, content: bytes) -> None:
        self._runtime, self._content = runtime, content

    def load(self, optimized: str) -> None:
        options = self._runtime.SessionOptions()
        # With one thread, timings do not depend on idle cores.
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        options.optimized_model_filepath = optimized
        self._session = self._runtime.InferenceSession(self._content, options, ["CPUExecutionProvider"])

    def run(self, arrays: dict[str, np.ndarray]) -> list[np.ndarray]:
        used = {value.name: arrays[value.name] for value in self._session.get_inputs()}
        return list(map(np.asarray, self._session.run(None, used)))

    def seconds(self, arrays: dict[str, np.ndarray]) -> float:
        start = time.perf_counter()
        self.run(arrays)
        return time.perf_counter() - start


@dataclass(frozen=True)
class Case:
    """An input, with the reference graph's results, and the results when only weights are quantized."""

    feed: Feed
    quantized: list[Tensor]
    weight_only: list[Tensor]


@dataclass(frozen=True)
class Reference:
    """The reference graph, and the same graph with float activations."""

    quantized: ScriptModule
    weight_only: ScriptModule

    def case(self, call: Call) -> Case:
        quantized, weight_only = (
            list(tensors_in(models.run(model, call, "The model raised on a sample")))
            for model in (self.quantized, self.weight_only)
        )
        return Case(feed_of(self.quantized, call), quantized, weight_only)


def check(session: Session, cases: Sequence[Case]) -> float | None:
    """The file's SQNR against the reference graph. It raises if quantization cannot explain the error."""
    meter, baseline = OutputMeter(), OutputMeter()
    for case in cases:
        meter.add("output", case.quantized, session.run(case.feed))
        baseline.add("output", case.quantized, case.weight_only)
    least = min(thresholds.FLOAT_KERNEL, (baseline.sqnr or thresholds.FLOAT_KERNEL) - _MARGIN_DECIBELS)
    is_noisy = meter.sqnr is not None and meter.sqnr < least
    if is_noisy or meter.exact_share < _MIN_EXACT_SHARE * baseline.exact_share:
        raise VerificationError(
            f"ONNX Runtime gives other results than torch, so nothing was written: {meter.describe()}."
        )
    return meter.sqnr
