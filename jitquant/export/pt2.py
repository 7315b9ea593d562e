"""Files for ``torch.export.load``: a float model, a reference graph, or a result on turbo's kernels."""

import contextlib
import io
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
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
from ..passes.notices import notify
from ..passes.program import manifest
from ..passes.pt2 import size_guards
from ..passes.pt2 import write as writer
from ..passes.pt2.decomposed import use_decomposed_ops
from ..passes.pt2.size_assertions import assert_in_graph
from ..runtime import calls, models, text_files
from ..runtime.calls import Call, Inputs, signature_of
from ..runtime.files import write
from .check import CannotRun, Case, Reference, fake_quantized, trial_calls
from .other_shapes import Axis, AxisGroup, Resizer, named_tensors, widest
from .pt2_session import Session, StatefulReference, plain
from .sources import first_kernel, is_generator, is_turbo, weight_formats

_REMEDY = 'Quantize the float model again with target="reference" (--target reference), or "turbo".'


@dataclass(frozen=True)
class Pt2Export:
    """``shapes`` has each input's sizes. That of a free axis is text, such as ``"1.."`` or ``"1..512"``.

    The file takes the arguments in ``keywords`` only by name, and the others only by position. ``sqnr`` is
    that of the loaded file's outputs against the model's.
    """

    size_bytes: int
    shapes: dict[str, list[int | str]]
    keywords: tuple[str, ...]
    sqnr: float | None


@dataclass(frozen=True)
class Checked:
    """An exported ``program``, its file's ``content``, and the least and greatest size of each free axis."""

    program: ExportedProgram
    content: bytes
    bounds: dict[Axis, size_guards.Bounds]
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
            position or by name, but a lone argument goes by position. Other shapes are made from them, to
            find the axes that may have any size.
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
    keywords = tuple(checked.program.example_inputs[1])
    return Pt2Export(len(checked.content), checked.shapes, keywords, checked.sqnr)


def settings_for_pt2(settings: dict[str, Any]) -> dict[str, Any]:
    """The user's arguments for ``quantize``, with those that make its result fit for ``export_pt2``."""
    target = settings.get("target", "auto")
    if target == "turbo":
        return settings
    if target not in ("auto", "reference") and not settings.get("debug"):
        raise ConfigError(
            f"A .pt2 file cannot hold the kernels of {target}. Give --target reference, or turbo."
        )
    # Torch's costs say nothing about another back end's.
    return {
        **settings,
        "target": "reference" if target == "auto" else target,
        "cost_model": False,
        "debug": True,
    }


def describe(report: Pt2Export) -> list[str]:
    lines = describe_shapes(report.shapes)
    return lines + ([f"give it {', '.join(report.keywords)} by name"] if report.keywords else [])


def describe_shapes(shapes: dict[str, list[int | str]]) -> list[str]:
    inputs = (f"{name} [{', '.join(map(str, sizes))}]" for name, sizes in shapes.items())
    return [f"it takes {', '.join(inputs)}"] if shapes else []


def checked_program(model: ScriptModule, inputs: Inputs, files: dict[str, bytes] | None = None) -> Checked:
    """The model's ``forward``, with as many free axes as it is right on."""
    program = forward_of(model)
    trials = forward_calls(model, inputs)
    reference = reference_for(model, program)
    if not is_turbo(model, program):
        use_decomposed_ops(program, weight_formats(model))
    resizer = Resizer(reference, trials)
    attempts = _Attempts(program, reference, resizer, list(map(reference.case, trials)), files or {})
    checked, dropped = widest(resizer.groups(resizer.sizes), attempts.best)
    if checked is None:
        raise attempts.failure
    if refused := [*checked.refused, *(group.cases[0] for group in dropped)]:
        example = calls.describe([refused[0].call.args, refused[0].call.kwargs])
        notify(f"The .pt2 file refuses some sizes that the model takes, such as {example}.")
    return checked


@dataclass
class _Attempts:
    """Exports one program in several ways. ``failure`` is why the last resolved one was not kept."""

    program: Program
    reference: Reference
    resizer: Resizer
    samples: list[Case]
    files: dict[str, bytes]
    failure: Exception = field(init=False)
    resolves_branches: bool = False

    def best(self, groups: Sequence[AxisGroup]) -> Checked | None:
        """Branches on sizes are resolved, unless keeping them lets the file take more sizes."""
        resolved, self.resolves_branches = None, False
        try:
            resolved = self.checked(groups, keeps_branches=False)
        except (ModelError, VerificationError) as error:
            self.failure = error
        if self.resolves_branches and (resolved is None or resolved.refused):
            with contextlib.suppress(ModelError, VerificationError):
                kept = self.checked(groups, keeps_branches=True)
                if resolved is None or len(kept.refused) < len(resolved.refused):
                    return kept
        return resolved

    def checked(self, groups: Sequence[AxisGroup], keeps_branches: bool, is_lenient: bool = True) -> Checked:
        model, example = self.reference.model, self.resizer.example(groups)
        free = dict.fromkeys(self.resizer.varying.union(*(group.axes for group in groups)))
        exported = export_with(self.program, model, example, free, keeps_branches)
        # The sample may be much smaller than the example that was made from it.
        writer.set_example(exported, plain(self.samples[0].call.args), plain(self.samples[0].call.kwargs))
        self.resolves_branches |= writer.resolves_branches(exported)
        if is_lenient:
            size_guards.allow_special_sizes(exported)
        else:
            size_guards.require_at_least(exported, 2)
        assert_in_graph(exported)
        content = _saved(exported, self.files)
        session = Session(content, self.reference, is_turbo(model, self.program))
        try:
            sqnr = session.check_samples(self.samples)
            refused = session.check_other_shapes(self.samples, self.resizer.other_cases(groups))
        except VerificationError as error:
            if isinstance(error, CannotRun) or not (is_lenient and free):
                raise
            # The model does something else at a size of 1, or needs one of the guards that were dropped.
            try:
                return self.checked(groups, keeps_branches, is_lenient=False)
            except CannotRun:
                raise error from None
        return Checked(exported, content, *sizes_of(exported, model, example), sqnr, refused)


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
    program = flatten(model)
    on_turbo = is_turbo(model, program)
    manifest.restore_paths(program, manifest.read(model), manifest.ModelKind.QUANTIZED)
    program.methods = {"forward": program.methods["forward"]}
    # Another spelling of a float op might give other bits.
    run(program, ["freeze"] if on_turbo else pipelines.SIMPLIFY)
    if not on_turbo and (kernel := first_kernel(model, program)):
        raise ModelError(
            f"This model calls 8-bit kernels, which torch.export does not have: {kernel}. {_REMEDY}"
        )
    writer.prepare_for_inference(program)
    return program


def forward_calls(model: ScriptModule, inputs: Inputs) -> list[Call]:
    """The trial calls. An exported program takes its arguments in one way, which is the first sample's."""
    trials = trial_calls(model, inputs)
    if any(call.method != "forward" for call in trials):
        raise ConfigError("An exported program holds only forward, so give inputs for no other method.")
    names, count = list(signature_of(model, "forward").positions), len(trials[0].args)
    given = {name for call in trials for name in (*names[: len(call.args)], *call.kwargs)}
    # Samples that are read from a file always have names, and few users would name the only argument.
    count, uniform = 1 if given == set(names[:1]) else count, []
    for call in trials:
        args = tree_map_only(torch.Tensor, torch.Tensor.contiguous, call.positional(model).args)
        kwargs = {name: x for name, x in zip(names[count:], args[count:], strict=True) if name in given}
        uniform.append(Call("forward", args[:count], kwargs))
    return uniform


def reference_for(model: ScriptModule, program: Program) -> Reference:
    """What the file of ``forward_of(model)`` must match. The model's state is left as it is."""
    rounds = any(node.kind == "aten::dequantize" for node in program.walk())
    weight_only = fake_quantized(program, activations=False) if rounds else None
    kind = StatefulReference if program.used_state() else Reference
    return kind(
        models.private_copy(model) if getattr(model, "training", False) else model, weight_only, plain
    )


def export_with(
    program: Program,
    model: ScriptModule,
    example: Call,
    free: dict[Axis, int | None],
    keeps_branches: bool = False,
) -> ExportedProgram:
    """Export with these free axes, each with its greatest size or None. The example has 2 or more there."""
    example = example.copy()
    axes = {
        tensor: {number: most for (owner, number), most in free.items() if owner == name}
        for name, tensor in named_tensors(model, example).items()
    }
    return writer.export(program, plain(example.args), plain(example.kwargs), axes, keeps_branches)


def _saved(exported: ExportedProgram, files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    try:
        torch.export.save(exported, buffer, extra_files=text_files.encode(files))
    except Exception as error:
        raise ModelError(f"torch.export cannot save this model: {last_line(error)}") from error
    return buffer.getvalue()


def sizes_of(
    exported: ExportedProgram, model: ScriptModule, example: Call
) -> tuple[dict[Axis, size_guards.Bounds], dict[str, list[int | str]]]:
    """The bounds of the free axes, and each input's shape."""
    bounds, shapes = dict[Axis, size_guards.Bounds](), {}
    for name, sizes in zip(named_tensors(model, example), size_guards.input_sizes(exported), strict=True):
        bounds |= {(name, axis): size for axis, size in enumerate(sizes) if isinstance(size, tuple)}
        shapes[name] = [f"{size[0]}..{size[1] or ''}" if isinstance(size, tuple) else size for size in sizes]
    return bounds, shapes
