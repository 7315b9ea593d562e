"""Files for ``torch.export.load``: a float model, a reference graph, or a result on turbo's kernels."""

import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.jit import ScriptModule
from torch.utils._pytree import tree_map_only

from .. import tracing
from ..data.overwriting import check_outputs, files_behind
from ..passes import Program, flatten, pipelines, run
from ..passes.errors import ConfigError, ModelError, VerificationError, last_line
from ..passes.program import manifest
from ..passes.pt2 import size_guards
from ..passes.pt2 import write as writer
from ..passes.pt2.decomposed import use_decomposed_ops
from ..runtime import engines, models, text_files
from ..runtime.calls import Call, Inputs, signature_of
from ..runtime.files import write
from .check import CannotRun, Case, Reference, fake_quantized, trial_calls
from .other_shapes import Axis, AxisGroup, Resizer, named_tensors, widest
from .pt2_session import Session, StatefulReference, plain
from .sources import first_kernel, is_generator

_REMEDY = 'Quantize the float model again with target="reference" (--target reference), or "turbo".'


@dataclass(frozen=True)
class Pt2Export:
    """``shapes`` has each input's sizes. That of a free axis is text, such as ``"1.."`` or ``"1..512"``.

    ``sqnr`` is that of the loaded file's outputs against the model's.
    """

    size_bytes: int
    shapes: dict[str, list[int | str]]
    sqnr: float | None


@dataclass(frozen=True)
class Checked:
    """An exported ``program``, its file's ``content``, and the least and greatest size of each free axis."""

    program: ExportedProgram
    content: bytes
    bounds: dict[Axis, tuple[int, int | None]]
    shapes: dict[str, list[int | str]]
    sqnr: float | None
    # The resized cases that the model takes and the file refuses.
    refused: list[Case]


def export_pt2(
    model: models.Model,
    path: str | os.PathLike[str],
    inputs: Inputs,
    *,
    extra_files: dict[str, bytes] | None = None,
) -> Pt2Export:
    """Write ``forward`` as a ``.pt2`` file, once ``torch.export.load`` has run it with the right results.

    Args:
        model: A float model, or one that was quantized for ``reference`` or ``turbo``.
        inputs: Samples, of which the first four are tried. The file is called as the first one is, by
            position or by name. Other shapes are made from them, to find the axes that may have any size.
        extra_files: Stored beside the model. One that is not UTF-8 text is stored in Base64, under
            ``NAME;base64``.
    """
    check_outputs([Path(path)], files_behind(model, inputs))
    source, inputs = tracing.compiled(model, inputs)
    files = dict(extra_files or {})
    if manifest.kind_of(source) is manifest.ModelKind.QUANTIZED:
        files[text_files.MANIFEST] = getattr(source, manifest.ATTRIBUTE).encode()
    checked = checked_program(source, inputs, files)
    write(Path(path), checked.content)
    return Pt2Export(len(checked.content), checked.shapes, checked.sqnr)


def settings_for_pt2(settings: dict[str, Any]) -> dict[str, Any]:
    """The user's arguments for ``quantize``, with those that make its result fit for ``export_pt2``."""
    target = settings.get("target", "auto")
    if target == "turbo":
        return settings
    # Torch's costs say nothing about another back end's.
    return {
        **settings,
        "target": "reference" if target == "auto" else target,
        "cost_model": False,
        "debug": True,
    }


def describe(report: Pt2Export) -> list[str]:
    shapes = (f"{name} [{', '.join(map(str, sizes))}]" for name, sizes in report.shapes.items())
    return [f"it takes {', '.join(shapes)}"] if report.shapes else []


def checked_program(model: ScriptModule, inputs: Inputs, files: dict[str, bytes] | None = None) -> Checked:
    """The model's ``forward``, with as many free axes as it is right on."""
    program = forward_of(model)
    trials = forward_calls(model, inputs)
    reference = reference_for(model, program)
    if engines.target_of(model) != "turbo":
        use_decomposed_ops(program)
    cases = list(map(reference.case, trials))
    resizer = Resizer(reference, trials)
    failures: list[Exception] = []

    def attempt(groups: Sequence[AxisGroup], is_lenient: bool = True) -> Checked | None:
        axes = resizer.varying.union(*(group.axes for group in groups))
        try:
            exported = export_with(program, model, resizer.example(groups), dict.fromkeys(axes))
            if is_lenient:
                size_guards.allow_special_sizes(exported)
            session = Session(content := _saved(exported, files or {}), reference)
            sqnr = session.check_samples(cases)
            refused = session.check_other_shapes(cases, resizer.other_cases(groups))
        except (ModelError, VerificationError) as error:
            failures.append(error)
            is_wrong = not isinstance(error, ModelError | CannotRun)
            return attempt(groups, is_lenient=False) if is_wrong and is_lenient and axes else None
        return Checked(exported, content, *_sizes(exported, model, trials[0]), sqnr, refused)

    checked, _ = widest(resizer.groups(resizer.sizes), attempt)
    if checked is None:
        raise failures[-1]
    return checked


def forward_of(model: ScriptModule) -> Program:
    """The model's ``forward``, frozen and with module paths. It raises if no ``.pt2`` file can hold that."""
    if is_generator(model):
        raise ModelError(
            "A .pt2 file cannot hold a generator. For a decoder's forward alone, run jitquant quantize "
            "NAME --hf --calibration DATA -o OUT.pt2."
        )
    if manifest.kind_of(model) is manifest.ModelKind.PREPARED:
        raise ModelError("This model still has observers. Pass it through convert_jit first.")
    signature_of(model, "forward")
    program, is_turbo = flatten(model), engines.target_of(model) == "turbo"
    manifest.restore_paths(program, manifest.read(model), manifest.ModelKind.QUANTIZED)
    program.methods = {"forward": program.methods["forward"]}
    # Another spelling of a float op might give other bits.
    run(program, ["freeze"] if is_turbo else pipelines.SIMPLIFY)
    if not is_turbo and (kernel := first_kernel(model, program)):
        raise ModelError(
            f"This model calls 8-bit kernels, which torch.export does not have: {kernel}. {_REMEDY}"
        )
    return program


def forward_calls(model: ScriptModule, inputs: Inputs) -> list[Call]:
    """The trial calls. An exported program takes its arguments in one way, which is the first sample's."""
    trials = trial_calls(model, inputs)
    if any(call.method != "forward" for call in trials):
        raise ConfigError("An exported program holds only forward, so give inputs for no other method.")
    names, count = list(signature_of(model, "forward").positions), len(trials[0].args)
    given = {name for call in trials for name in (*names[: len(call.args)], *call.kwargs)}
    calls = []
    for call in trials:
        args = tree_map_only(torch.Tensor, torch.Tensor.contiguous, call.positional(model).args)
        kwargs = {name: x for name, x in zip(names[count:], args[count:], strict=True) if name in given}
        calls.append(Call("forward", args[:count], kwargs))
    return calls


def reference_for(model: ScriptModule, program: Program) -> Reference:
    """What the file of ``forward_of(model)`` must match. The caller's model is never run."""
    rounds = any(node.kind == "aten::dequantize" for node in program.walk())
    weight_only = fake_quantized(program, activations=False) if rounds else None
    kind = StatefulReference if program.used_state() else Reference
    return kind(
        model if kind is StatefulReference or not model.training else models.private_copy(model),
        weight_only,
        plain,
    )


def export_with(
    program: Program, model: ScriptModule, example: Call, free: dict[Axis, int | None]
) -> ExportedProgram:
    """Export with these free axes, each with its greatest size or None. The example has 2 or more there."""
    example = example.copy()
    axes = {
        tensor: {number: most for (owner, number), most in free.items() if owner == name}
        for name, tensor in named_tensors(model, example).items()
    }
    return writer.export(program, plain(example.args), plain(example.kwargs), axes)


def _saved(exported: ExportedProgram, files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    try:
        torch.export.save(exported, buffer, extra_files=text_files.encode(files))
    except Exception as error:
        raise ModelError(f"torch.export cannot save this model: {last_line(error)}") from error
    return buffer.getvalue()


def _sizes(
    exported: ExportedProgram, model: ScriptModule, example: Call
) -> tuple[dict[Axis, tuple[int, int | None]], dict[str, list[int | str]]]:
    """The bounds of the free axes, and each input's shape."""
    bounds, shapes = {}, {}
    for name, sizes in zip(named_tensors(model, example), size_guards.input_sizes(exported), strict=True):
        bounds |= {(name, axis): size for axis, size in enumerate(sizes) if isinstance(size, tuple)}
        shapes[name] = [f"{size[0]}..{size[1] or ''}" if isinstance(size, tuple) else size for size in sizes]
    return bounds, shapes
