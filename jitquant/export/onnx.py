"""ONNX files in the QDQ form: float ops between QuantizeLinear and DequantizeLinear."""

import os
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.jit import ScriptModule

from .. import tracing
from ..config.forms import OptionalRule
from ..data.overwriting import check_outputs, files_behind
from ..passes import Program, flatten, pipelines, run
from ..passes.errors import ConfigError, ModelError
from ..passes.export.attention import write_out_attention
from ..passes.export.bags import respell_bags
from ..passes.export.conditions import respell_conditions
from ..passes.export.dynamic_layers import use_integer_matmuls
from ..passes.export.embeddings import quantized_embeddings, use_integer_embeddings
from ..passes.export.for_onnx import quantized_weights, specialize
from ..passes.export.guards import keep_guards
from ..passes.export.masks import respell_mask_ops
from ..passes.export.saturation import avoid_saturation
from ..passes.export.view_writes import write_whole_tensors
from ..passes.notices import notify, quiet
from ..passes.program import manifest
from ..runtime import engines, models
from ..runtime.calls import Call, Inputs
from ..runtime.extras import require
from ..runtime.files import write
from .check import Case, Reference, fake_quantized, flat, trial_calls
from .onnx_axes import find_dynamic_axes
from .onnx_conversion import converted
from .onnx_interface import feed_of, keyed_outputs, numbered_outputs, store_files
from .onnx_saturation import check_saturation, keep_float_layers
from .onnx_session import Session
from .onnx_speed import warn_if_slower
from .onnx_weights import store_as_integers
from .other_shapes import Axis, Resizer, check_ranks
from .sources import first_kernel, is_generator

# The ops whose weights the file can hold only as floats.
FLOAT_ONLY = ("recurrent", "recurrent_cell")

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


def export_onnx(
    model: models.Model,
    path: str | os.PathLike[str],
    inputs: Inputs,
    *,
    named_outputs: bool = False,
    extra_files: dict[str, bytes] | None = None,
) -> OnnxExport:
    """Write ``forward`` as an ``.onnx`` file, once ONNX Runtime has run it with the right results.

    Args:
        model: A reference graph, from ``quantize(..., target="reference")``.
        inputs: Samples, of which the first four are tried. Other shapes are made from them, to find
            the axes that may have any size in the file.
        named_outputs: Name the outputs after the keys of a dict or the fields of a NamedTuple, rather
            than ``output`` or ``output_0``, ``output_1`` and so on.
        extra_files: Files to store in the model's ``metadata_props``, by name. One that is not UTF-8 text
            is stored in Base64, under ``NAME;base64``.
    """
    onnx, _ = libraries()
    check_outputs([Path(path)], files_behind(model, inputs))
    source, inputs = tracing.compiled(model, inputs)
    if is_generator(source):
        raise ModelError(
            "An ONNX file cannot hold a generator. For a decoder's forward alone, run jitquant quantize "
            "NAME --hf --calibration DATA -o OUT.onnx."
        )
    trials = [call.positional(source) for call in trial_calls(source, inputs)]
    if any(call.method != "forward" for call in trials):
        raise ConfigError("An ONNX file holds only forward, so give inputs for no other method.")
    program = _reference_program(source)
    reference = Reference(fake_quantized(program, True), fake_quantized(program, False), flat)
    cases = [reference.case(call) for call in trials]
    feeds = [feed_of(source, call) for call in trials]
    check_ranks(feeds)
    if named_outputs:
        outputs = keyed_outputs(models.run(source, trials[0], "The model raised on sample 0"), feeds[0])
    else:
        outputs = numbered_outputs(len(cases[0].expected))

    _rewrite_for_exporter(program, trials, cases[0])

    def float_graph(axes: Collection[Axis]) -> Session:
        graph = converted(fake_quantized(program, False), trials[0], outputs, axes)
        return Session(graph.SerializeToString(), source)

    dynamic = find_dynamic_axes(Resizer(reference, trials), float_graph)
    with quiet():
        avoid_saturation(program)
        use_integer_matmuls(program)
    use_integer_embeddings(program)
    proto = converted(fake_quantized(program, True), trials[0], outputs, dynamic.axes)
    store_as_integers(onnx, proto.graph, quantized_weights(program))
    keep_float_layers(onnx, proto.graph)
    store_files(proto, extra_files or {})
    content = proto.SerializeToString()

    with tempfile.TemporaryDirectory() as folder:
        session = Session(content, source, optimized := Path(folder, "optimized.onnx"))
        check_saturation(onnx, onnx.load(optimized).graph)
    sqnr = session.check(cases)
    if dynamic.cases:
        # The samples are included, as a few small results give a poor estimate of the quantization noise.
        session.check([*cases, *dynamic.cases])
    if dynamic.float_graph is not None:
        warn_if_slower(session, dynamic.float_graph, feeds[0])
    write(Path(path), content)
    names = [tuple(value.name for value in side) for side in (proto.graph.input, proto.graph.output)]
    return OnnxExport(len(content), names[0], names[1], sqnr)


def settings_for_onnx(settings: dict[str, Any]) -> dict[str, Any]:
    """The user's arguments for ``quantize``, with those that make its result fit for ``export_onnx``."""
    libraries()
    if settings.get("weight_bits", 8) != 8:
        raise ConfigError("An ONNX file would hold 4-bit weights as floats. Write a .pt2 file, or use turbo.")
    target = settings.get("target", "auto")
    return {
        **settings,
        "target": "reference" if target == "auto" else target,
        "config": [*(OptionalRule(None, op=op) for op in FLOAT_ONLY), *settings.get("config", ())],
        # Torch's costs say nothing about another runtime's.
        "cost_model": False,
        "debug": True,
    }


def libraries() -> tuple[Any, Any]:
    return require("onnx", "onnx"), require("onnxruntime", "onnx")


def _reference_program(model: ScriptModule) -> Program:
    program = flatten(model)
    program.methods = {"forward": program.methods["forward"]}
    run(program, pipelines.SIMPLIFY)
    if kernel := first_kernel(model, program):
        raise ModelError(f"This model calls 8-bit kernels, which ONNX does not have: {kernel}. {_REMEDY}")
    if engines.target_of(model) == "turbo":
        raise ModelError(f"ONNX cannot carry a model that is quantized for turbo. {_REMEDY}")
    if not quantized_weights(program):
        if manifest.kind_of(model) is not manifest.ModelKind.QUANTIZED:
            raise ModelError(f"An ONNX export needs quantized layers, and this model has none. {_REMEDY}")
        if not quantized_embeddings(program):
            notify(
                "Quantizing left every layer in float, so the ONNX file is all float too. explain says why; "
                "cost_model=False quantizes layers that are too small to gain in torch."
            )
    if program.live_state():
        raise ModelError(f"ONNX has no state, and this model changes {next(iter(program.live_state()))}.")
    # The reference needs this too: torch's result is undefined on a resized input with a wrong last offset.
    respell_bags(program)
    return program


def _rewrite_for_exporter(program: Program, trials: Sequence[Call], case: Case) -> None:
    """Rewrite the ops that torch's exporter lacks or converts wrongly."""
    write_whole_tensors(program)
    specialize(
        program, lambda module: [models.run(module, call, "The model raised on a sample") for call in trials]
    )
    if case.expected:
        keep_guards(program, case.expected[0].dtype)
    respell_conditions(program)
    respell_mask_ops(program)
    write_out_attention(program)
