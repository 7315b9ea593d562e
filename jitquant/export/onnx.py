"""ONNX files in the QDQ form: float ops between QuantizeLinear and DequantizeLinear."""

import io
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.jit import ScriptModule

from ..config.forms import StockRule
from ..data.overwriting import check_outputs, files_behind
from ..passes import Program, flatten, pipelines, run
from ..passes.bridge.onnx_log import without_onnx_log
from ..passes.errors import ConfigError, ModelError, VerificationError
from ..passes.export.for_onnx import quantized_weights, specialize, use_fake_quantization
from ..passes.ir import namespaces
from ..passes.ir.data import tensors_in
from ..passes.notices import notify, quiet
from ..passes.program import manifest
from ..passes.quant import stored
from ..reports.outputs import OutputMeter
from ..runtime import models
from ..runtime.calls import Call, Inputs, last_line, signature_of
from ..runtime.extras import require
from ..runtime.files import write
from .onnx_weights import store_as_integers
from .trials import trial_calls

# The entries whose weights the file can hold only as floats.
FLOAT_ONLY = ("embedding", "embedding_bag", "recurrent", "recurrent_cell")

_OPSET = 17
_CLOSE_SQNR = 40.0
# A runtime rounds biases too, and some values the other way. In a deep model that grows to a few times
# the noise that rounding the activations makes.
_MARGIN_DECIBELS = 10.0
_LEAST_EXACT_SHARE = 0.75
_REMEDY = (
    "Make it from the float model: jitquant quantize FLOAT.pt --calibration DATA -o OUT.onnx, or in "
    'Python export_onnx(quantize(model, data, target="reference"), ...).'
)


@dataclass(frozen=True)
class OnnxExport:
    """``sqnr`` is that of ONNX Runtime's outputs against the reference graph's."""

    size_bytes: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    sqnr: float | None


def export_onnx(model: models.Model, path: str | os.PathLike[str], inputs: Inputs) -> OnnxExport:
    """Write ``forward`` as an ``.onnx`` file, once ONNX Runtime has run it with the right results.

    Args:
        model: A reference graph, from ``quantize(..., target="reference")``.
        inputs: Samples, of which the first four are tried. The first axis of each input, and any that
            differs among those samples, may have any size in the file.
    """
    onnx, runtime = libraries()
    check_outputs([Path(path)], files_behind(model, inputs))
    source = models.compiled(model)
    trials = trial_calls(source, inputs)
    if any(call.method != "forward" for call in trials):
        raise ConfigError("An ONNX file holds only forward, so give inputs for no other method.")
    program = _reference_program(source, trials)
    rounded, unrounded = (_fake_quantized(program, activations) for activations in (True, False))
    outputs = len(list(tensors_in(models.run(rounded, trials[0], "The model raised on sample 0"))))
    proto = onnx.load_from_string(_converted(rounded, trials, outputs))
    _separate_results(onnx, proto.graph)
    store_as_integers(onnx, proto.graph, quantized_weights(program))
    content = proto.SerializeToString()
    sqnr = _check(runtime, content, rounded, unrounded, trials)
    write(Path(path), content)
    names = [tuple(value.name for value in side) for side in (proto.graph.input, proto.graph.output)]
    return OnnxExport(len(content), names[0], names[1], sqnr)


def settings_for_onnx(settings: dict[str, Any]) -> dict[str, Any]:
    """The user's arguments for ``quantize``, with those that make its result fit for ``export_onnx``."""
    libraries()
    target = settings.get("target", "auto")
    return {
        **settings,
        "target": "reference" if target == "auto" else target,
        "config": [*(StockRule(None, op=entry) for entry in FLOAT_ONLY), *settings.get("config", ())],
        # Torch's costs say nothing about another runtime's.
        "cost_model": False,
        "debug": True,
    }


def libraries() -> tuple[Any, Any]:
    return require("onnx", "onnx"), require("onnxruntime", "onnx")


def _reference_program(model: ScriptModule, trials: Sequence[Call]) -> Program:
    program = flatten(model)
    program.methods = {"forward": program.methods["forward"]}
    run(program, pipelines.SIMPLIFY)
    _refuse_kernels(model, program)
    if models.target_of(model) == "turbo":
        raise ModelError(f"ONNX cannot carry a model that is quantized for turbo. {_REMEDY}")
    if not quantized_weights(program):
        if manifest.stage_of(model) is not manifest.Stage.QUANTIZED:
            raise ModelError(f"An ONNX export needs quantized layers, and this model has none. {_REMEDY}")
        notify(
            "Quantizing left every layer in float, so the ONNX file is all float too. explain says why; "
            "cost_model=False quantizes layers that are too small to gain in torch."
        )
    if program.live_state():
        raise ModelError(f"ONNX has no state, and this model changes {next(iter(program.live_state()))}.")
    specialize(
        program, lambda module: [models.run(module, call, "The model raised on a sample") for call in trials]
    )
    return program


def _refuse_kernels(model: ScriptModule, program: Program) -> None:
    # The plan also knows the kernels of a target that this process has not registered.
    content = manifest.read(model)
    decisions = stored.read_plan(content["plan"]).decisions if "plan" in content else {}
    planned = {d.kernel for d in decisions.values() if namespaces.of(d.kernel) != "aten"}
    for kind in (node.kind for node in program.walk()):
        if namespaces.is_kernel(kind) or kind.startswith("aten::quantized_") or kind in planned:
            raise ModelError(f"This model calls 8-bit kernels, which ONNX does not have: {kind}. {_REMEDY}")


def _fake_quantized(program: Program, activations: bool) -> ScriptModule:
    program = program.copy()
    with quiet():
        use_fake_quantization(program, activations)
    return program.to_module(share_weights=True)


def _named_tensors(model: ScriptModule, call: Call) -> dict[str, torch.Tensor]:
    named = {}
    for name, value in zip(signature_of(model, "forward").positions, call.args, strict=True):
        if isinstance(value, torch.Tensor):
            named[name] = value
        elif isinstance(value, int | float):
            named[name] = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
        elif value is None:
            raise ModelError(f"An ONNX export needs a value for every input, and {name} is None.")
        else:
            named.update((f"{name}_{index}", tensor) for index, tensor in enumerate(tensors_in(value)))
    return named


def _converted(model: ScriptModule, trials: Sequence[Call], outputs: int) -> bytes:
    feeds = [_named_tensors(model, call) for call in trials]
    free_axes = {
        name: {
            axis: f"{name}_{axis}"
            for axis in range(tensor.dim())
            if axis == 0 or any(feed[name].shape[axis] != tensor.shape[axis] for feed in feeds)
        }
        for name, tensor in feeds[0].items()
    }
    buffer: Any = io.BytesIO()
    try:
        # The exporter's warnings are about its own age and about shapes. The check that follows decides.
        with warnings.catch_warnings(), without_onnx_log():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                model,
                trials[0].args,
                buffer,
                dynamo=False,
                opset_version=_OPSET,
                input_names=list(feeds[0]),
                output_names=["output"] if outputs == 1 else [f"output_{i}" for i in range(outputs)],
                dynamic_axes=free_axes,
            )
    except Exception as error:
        raise ModelError(f"Torch's ONNX exporter cannot convert this model: {last_line(error)}") from error
    return bytes(buffer.getvalue())


def _separate_results(onnx: Any, graph: Any) -> None:
    """Copy a value that a branch yields twice, as ONNX Runtime fills in only one of the two."""
    branches = [part.g for node in graph.node for part in node.attribute if part.HasField("g")]
    for branch in branches:
        _separate_results(onnx, branch)
        for index, result in enumerate(branch.output):
            if any(earlier.name == result.name for earlier in branch.output[:index]):
                copy = f"{result.name}/copy_{index}"
                branch.node.append(onnx.helper.make_node("Identity", [result.name], [copy]))
                result.name = copy


def _check(
    runtime: Any, content: bytes, rounded: ScriptModule, unrounded: ScriptModule, trials: Sequence[Call]
) -> float | None:
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        wanted = [value.name for value in session.get_inputs()]
        feeds = [_named_tensors(rounded, call) for call in trials]
        results = [session.run(None, {name: feed[name].numpy() for name in wanted}) for feed in feeds]
    except Exception as error:
        raise VerificationError(
            f"ONNX Runtime cannot run the export, so nothing was written: {last_line(error)}"
        ) from error
    meter, rounding = OutputMeter(), OutputMeter()
    for call, result in zip(trials, results, strict=True):
        expected, exact = (
            list(tensors_in(models.run(model, call, "The model raised on a sample")))
            for model in (rounded, unrounded)
        )
        meter.add("output", expected, [torch.from_numpy(np.asarray(array)) for array in result])
        rounding.add("output", expected, exact)
    least = min(_CLOSE_SQNR, (rounding.sqnr or _CLOSE_SQNR) - _MARGIN_DECIBELS)
    if (
        meter.sqnr is not None and meter.sqnr < least
    ) or meter.exact_share < _LEAST_EXACT_SHARE * rounding.exact_share:
        raise VerificationError(
            f"ONNX Runtime gives other results than torch, so nothing was written: {meter.describe()}."
        )
    return meter.sqnr
