"""ExecuTorch programs for XNNPACK, which phones run."""

import os
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch.jit import ScriptModule
from torch.utils._pytree import tree_leaves

from .. import tracing
from ..data.overwriting import check_outputs, files_behind
from ..passes import Program
from ..passes.errors import ModelError
from ..passes.pt2.for_xnnpack import rewrite_for_xnnpack
from ..passes.targets import xnnpack
from ..runtime import engines, models, text_files
from ..runtime.calls import Inputs
from ..runtime.files import write
from . import pt2
from .executorch_axes import checked_file
from .executorch_session import check_release
from .pt2_session import plain
from .sources import is_generator


@dataclass(frozen=True)
class ExecuTorchExport:
    """What a ``.pte`` file holds.

    Attributes:
        shapes: Each input's sizes. That of a free axis is text, such as ``"1..224"``.
        sqnr: That of the outputs in ExecuTorch's runtime, against the model's.
        xnnpack_ops: How many ops XNNPACK runs.
        partitions: How many calls of XNNPACK those take.
        other_ops: The ops that are left to ExecuTorch's own kernels, with their counts.
    """

    size_bytes: int
    shapes: dict[str, list[int | str]]
    sqnr: float | None
    xnnpack_ops: int
    partitions: int
    other_ops: dict[str, int]


def export_executorch(
    model: models.Model,
    path: str | os.PathLike[str],
    inputs: Inputs,
    *,
    extra_files: dict[str, bytes] | None = None,
) -> ExecuTorchExport:
    """Write ``forward`` as a ``.pte`` file, once ExecuTorch's runtime has run it with the right results.

    Args:
        model: A float model, or one that was quantized for ``xnnpack``.
        inputs: Samples, of which the first four are tried. The file takes no larger size along an axis
            than the samples have. It takes smaller ones where that leaves XNNPACK as much of the model.
        extra_files: Files by name, which the file's method ``extra_files`` gives as a JSON object. One that
            is not UTF-8 text is stored in Base64, under ``NAME;base64``.
    """
    check_release()
    check_outputs([Path(path)], files_behind(model, inputs))
    source, inputs = tracing.compiled(model, inputs)
    program = _forward_of(source)
    reference = replace(pt2.reference_for(source, program), form=lambda result: tree_leaves(plain(result)))
    rewrite_for_xnnpack(program)
    (content, partitions, left), shapes, sqnr = checked_file(
        program, reference, inputs, text_files.encode(extra_files or {})
    )
    write(Path(path), content)
    others = dict(Counter(op.name for op in left).most_common())
    return ExecuTorchExport(len(content), shapes, sqnr, sum(map(len, partitions)), len(partitions), others)


def settings_for_executorch(settings: dict[str, Any]) -> dict[str, Any]:
    """The user's arguments for ``quantize``, with the target that ``export_executorch`` needs."""
    check_release()
    target = settings.get("target", "auto")
    _check_target(None if target == "auto" else target)
    return {**settings, "target": xnnpack.NAME}


def describe(report: ExecuTorchExport) -> list[str]:
    total = report.xnnpack_ops + sum(report.other_ops.values())
    lines = [f"XNNPACK runs {report.xnnpack_ops} of {total} ops, in {report.partitions} partition(s)"]
    if counts := [f"{count} {name.partition('::')[2]}" for name, count in report.other_ops.items()]:
        lines.append(f"ExecuTorch's own kernels run {', '.join(counts)}")
    return [*lines, *pt2.describe_shapes(report.shapes)]


def _check_target(target: str | None) -> None:
    if target not in (None, xnnpack.NAME):
        raise ModelError(
            f"A .pte file cannot hold a model that is quantized for {target}. Quantize the float model with "
            'target="xnnpack" (--target xnnpack).'
        )


def _forward_of(model: ScriptModule) -> Program:
    if is_generator(model):
        raise ModelError(
            "A .pte file cannot hold a generator. For a decoder's forward alone, run jitquant quantize "
            "NAME --hf --calibration DATA -o OUT.pte."
        )
    _check_target(engines.target_of(model))
    program = pt2.forward_of(model)
    if state := program.used_state():
        raise ModelError(
            f"jitquant writes no state to a .pte file, and this model keeps {min(state)}. Make that an "
            "argument and a result of forward."
        )
    return program
