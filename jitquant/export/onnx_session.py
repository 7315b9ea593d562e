"""Runs an ONNX file in ONNX Runtime."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.jit import ScriptModule

from ..runtime.calls import Call
from ..runtime.extras import require
from .check import CannotRun, Case, check
from .isolation import Worker, WorkerError
from .onnx_interface import feed_of
from .other_shapes import Feed

RUNTIME = "ONNX Runtime"


class Session:
    """A file in ONNX Runtime, in a process of its own, that takes the calls of ``model``.

    The graph that it runs is saved at ``optimized``.
    """

    def __init__(self, content: bytes, model: ScriptModule, optimized: Path | None = None) -> None:
        self._model = model
        runner = _Runner(require("onnxruntime", "onnx"), content)
        self._worker = Worker(lambda method, *args: method(runner, *args))
        self._ask(_Runner.load, str(optimized or ""))

    def run(self, call: Call) -> list[Tensor]:
        return list(map(torch.from_numpy, self._ask(_Runner.run, _arrays(feed_of(self._model, call)))))

    def check(self, cases: Sequence[Case]) -> float | None:
        return check(RUNTIME, self.run, cases)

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
