"""Takes a module through torch's ONNX exporter."""

import contextlib
import io
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch.onnx
from torch.jit import ScriptModule

from ..passes.errors import ModelError
from ..runtime.calls import Call
from ..runtime.extras import require
from .isolation import Worker, WorkerError
from .onnx_interface import feed_of
from .other_shapes import Axis

_OPSET = 17


def converted(model: ScriptModule, example: Call, outputs: Sequence[str], dynamic: Collection[Axis]) -> Any:
    """The module as an ``onnx.ModelProto``. Axes that are not ``dynamic`` have the example's sizes."""
    onnx, inputs = require("onnx", "onnx"), list(feed_of(model, example))
    axes = {name: {axis: f"{name}_{axis}" for owner, axis in dynamic if owner == name} for name in inputs}

    def export() -> bytes:
        buffer: Any = io.BytesIO()
        # The exporter warns of its deprecation and of shapes. We check the result ourselves.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                model,
                example.copy().args,
                buffer,
                dynamo=False,
                opset_version=_OPSET,
                input_names=inputs,
                output_names=list(outputs),
                dynamic_axes=axes,
            )
        return bytes(buffer.getvalue())

    try:
        with contextlib.closing(Worker(export)) as exporter:
            proto = onnx.load_from_string(exporter())
    except WorkerError as error:
        raise ModelError(f"Torch's ONNX exporter cannot convert this model: {error}") from None
    _separate_results(onnx, proto.graph)
    return proto


def scopes(graph: Any) -> Iterator[Any]:
    """The graph, and those of its branches and loops."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from scopes(attribute.g)


def _separate_results(onnx: Any, graph: Any) -> None:
    """Copy a value that a branch yields twice, as ONNX Runtime fills in only one of the two."""
    for branch in list(scopes(graph))[1:]:
        for index, result in enumerate(branch.output):
            if any(earlier.name == result.name for earlier in branch.output[:index]):
                copy = f"{result.name}/copy_{index}"
                branch.node.append(onnx.helper.make_node("Identity", [result.name], [copy]))
                result.name = copy
