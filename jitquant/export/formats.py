"""The formats that the commands write beside TorchScript, by suffix. A new writer is one more entry."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import executorch, executorch_session, mobile, onnx, onnx_session, pt2, pt2_session, triton


@dataclass(frozen=True)
class Format:
    """How to make one kind of file.

    Attributes:
        runtime: What the file is run in, to check it.
        export: Takes a model, a path, inputs and ``extra_files``, and gives a dataclass with ``size_bytes``
            and ``sqnr``.
        settings: Turns the user's arguments for ``quantize`` into those whose result ``export`` takes.
        holds_generators: The file can have several methods, with loops and state.
        runs_torchscript: The file runs the kernels that the plan names, in torch's own interpreter.
        describe: Gives more lines for a command's summary, from what ``export`` gave.
    """

    runtime: str
    export: Callable[..., Any]
    settings: Callable[[dict[str, Any]], dict[str, Any]]
    holds_generators: bool = False
    runs_torchscript: bool = False
    describe: Callable[[Any], list[str]] = lambda report: []


FORMATS = {
    ".ptl": Format(
        mobile.RUNTIME,
        mobile.export_mobile,
        mobile.settings_for_mobile,
        holds_generators=True,
        runs_torchscript=True,
    ),
    ".onnx": Format(onnx_session.RUNTIME, onnx.export_onnx, onnx.settings_for_onnx),
    ".pt2": Format(pt2_session.RUNTIME, pt2.export_pt2, pt2.settings_for_pt2, describe=pt2.describe),
    ".pte": Format(
        executorch_session.RUNTIME,
        executorch.export_executorch,
        executorch.settings_for_executorch,
        describe=executorch.describe,
    ),
}
# It is a folder, with no suffix.
TRITON = Format(triton.RUNTIME, triton.export_triton, dict, describe=triton.describe)


def format_of(path: Path) -> Format | None:
    return FORMATS.get(path.suffix.lower())
