"""Files for the lite interpreter of PyTorch Mobile."""

import io
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch.jit import ScriptModule, mobile
from torch.utils import bundled_inputs

from .. import tracing
from ..data.overwriting import check_outputs, files_behind
from ..passes import Program, flatten, pipelines, run
from ..passes.backend.packing import using_engine
from ..passes.bridge import assembler
from ..passes.errors import ConfigError, ModelError, last_line
from ..passes.ir import namespaces
from ..passes.notices import quiet
from ..passes.program import manifest
from ..runtime import engines, models
from ..runtime.calls import Call, Inputs, inference, signature_of
from ..runtime.files import write
from .check import Reference, check, trial_calls

RUNTIME = "the lite interpreter"
FORMATS = ("zip", "flatbuffer")

_PHONE_TARGETS = ("qnnpack", "portable", "reference")
_X86_ONLY = ("mkldnn", "fbgemm", "_fp16")
_REMEDY = 'Quantize the float model again with target="qnnpack" (--target qnnpack), or "portable".'


@dataclass(frozen=True)
class MobileExport:
    """``operators`` are the root operators that a selective build needs.

    ``sqnr`` is that of the lite interpreter's outputs against torch's, both under qnnpack.
    """

    size_bytes: int
    methods: tuple[str, ...]
    operators: tuple[str, ...]
    sqnr: float | None


def export_mobile(
    model: models.Model,
    path: str | os.PathLike[str],
    inputs: Inputs,
    *,
    methods: Iterable[str] | None = None,
    format: str = "zip",
    bundle_inputs: bool = False,
    extra_files: dict[str, bytes] | None = None,
) -> MobileExport:
    """Write a ``.ptl`` file, once the lite interpreter has run it under qnnpack with the right results.

    Args:
        model: A float model, or one that was quantized for ``qnnpack`` or ``portable``.
        inputs: Samples, or a mapping from method name to samples. The first four of each are tried.
        methods: The methods to export. By default all public ones.
        format: ``zip``, or ``flatbuffer``, which loads faster.
        bundle_inputs: Store those samples in the file, for torch's benchmark tools.
        extra_files: Stored beside the model.
    """
    if format not in FORMATS:
        raise ConfigError(f"There is no mobile format {format!r}. Choose {' or '.join(FORMATS)}.")
    check_outputs([Path(path)], files_behind(model, inputs))
    source, inputs = tracing.compiled(model, inputs)
    check_target(engines.target_of(source))
    trials = [call.positional(source) for call in trial_calls(source, inputs)]
    with quiet(), using_engine("qnnpack"):
        program = _simplified(source, methods, trials)
        module = assembler.reload(program.to_module(share_weights=True))
        if bundle_inputs:
            _bundle(module, trials)
        content, lite = _compiled(module, format, extra_files or {})
        cases = list(map(Reference(assembler.reload(source).eval()).case, trials))
        sqnr = check(RUNTIME, partial(_run, lite), cases)
    write(Path(path), content)
    operators = tuple(sorted(mobile._export_operator_list(lite)))
    return MobileExport(len(content), tuple(program.methods), operators, sqnr)


def settings_for_mobile(settings: dict[str, Any]) -> dict[str, Any]:
    """The user's arguments for ``quantize``, with a target that a phone can run."""
    target = settings.get("target", "auto")
    check_target(target := "qnnpack" if target == "auto" else target)
    return {**settings, "target": target}


def check_target(target: str | None) -> None:
    if target not in (None, *_PHONE_TARGETS):
        raise ModelError(f"A phone cannot run a model that is quantized for {target}. {_REMEDY}")


def _simplified(model: ScriptModule, methods: Iterable[str] | None, trials: Sequence[Call]) -> Program:
    """The chosen methods, flat and frozen, with batch norms folded and dropout gone."""
    stage = manifest.kind_of(model)
    if stage is manifest.ModelKind.PREPARED:
        raise ModelError("This model still has observers. Pass it through convert_jit first.")
    program = flatten(model, [manifest.ATTRIBUTE] if stage is manifest.ModelKind.QUANTIZED else [])
    kept = list(program.methods if methods is None else methods)
    for name in kept:
        signature_of(model, name)
    if left_out := [call.method for call in trials if call.method not in kept]:
        raise ConfigError(f"There are inputs for {left_out[0]}, which is not among the methods to export.")
    program.methods = {name: program.methods[name] for name in kept}
    run(program, pipelines.SIMPLIFY)
    for node in program.walk():
        if namespaces.is_declared(node.kind) or any(part in node.kind for part in _X86_ONLY):
            raise ModelError(f"A phone cannot run {node.kind}. {_REMEDY}")
    return program


def _bundle(module: ScriptModule, trials: Sequence[Call]) -> None:
    inputs: dict[Any, Any] = defaultdict(list)
    functions = {call.method: getattr(module, call.method) for call in trials}
    for call in trials:
        inputs[functions[call.method]].append(call.args)
    bundled_inputs.augment_many_model_functions_with_bundled_inputs(module, inputs, skip_size_check=True)


def _compiled(module: ScriptModule, format: str, extra_files: dict[str, bytes]) -> tuple[bytes, Any]:
    """The file's content, and the lite module that it loads as."""
    try:
        content = module._save_to_buffer_for_lite_interpreter(
            _extra_files=extra_files, _use_flatbuffer=format == "flatbuffer"
        )
        return content, mobile._load_for_lite_interpreter(io.BytesIO(content))
    except RuntimeError as error:
        raise ModelError(
            f"The lite interpreter cannot take this model: {last_line(error)} Change that code, or leave "
            "out the method that holds it."
        ) from error


def _run(lite: Any, call: Call) -> Any:
    with inference():
        return lite.run_method(call.method, *call.args)
