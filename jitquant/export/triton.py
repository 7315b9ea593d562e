"""Model folders for the PyTorch back end of NVIDIA's Triton Inference Server."""

import io
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.jit import ScriptModule

from .. import tracing
from ..data.overwriting import files_behind
from ..metrics import thresholds
from ..passes.errors import CalibrationError, ConfigError, ModelError, VerificationError
from ..passes.ir.data import tensors_in
from ..passes.ir.signatures import REQUIRED
from ..passes.notices import notify
from ..passes.program import manifest
from ..runtime import archives, engines, models
from ..runtime.calls import Call, Inputs, needs, signature_of
from ..runtime.files import check_replaceable, write_folder
from .check import Case, Reference, check, flat, trial_calls
from .onnx_interface import keyed_outputs
from .other_shapes import Axis, Resizer, named_tensors
from .sources import is_generator
from .triton_config import ANY_SIZE, Port, config_text, output_name
from .triton_method import with_flat_forward

RUNTIME = "torch, called as Triton calls it"
MAX_BATCH_SIZE = 32
FILES = _CONFIG, _MODEL = "config.pbtxt", "1/model.pt"
# Triton cannot select an engine, so it runs on the one that torch starts with.
_ENGINES = (None, "x86")


@dataclass(frozen=True)
class TritonExport:
    """``inputs`` and ``outputs`` are the names that a client uses. ``max_batch_size`` is 0 for none."""

    size_bytes: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    max_batch_size: int
    sqnr: float | None


def export_triton(
    model: models.Model,
    path: str | os.PathLike[str],
    inputs: Inputs,
    *,
    max_batch_size: int = MAX_BATCH_SIZE,
    max_new_tokens: int | None = None,
    extra_files: dict[str, bytes] | None = None,
) -> TritonExport:
    """Write a model's folder for a Triton repository, once its file has given the model's results.

    Args:
        model: A float or a quantized model. A generator is served by its ``generate``.
        path: The folder, whose name is the model's in Triton.
        inputs: Samples of ``forward``. Their tensors become the inputs, and other arguments are fixed.
        max_batch_size: The most rows that dynamic batching may join. 0 turns batching off.
        max_new_tokens: The most tokens that a generator adds, in place of its own default.
        extra_files: Stored in the model's file.
    """
    if type(max_batch_size) is not int or not 0 <= max_batch_size < 2**31:
        raise ConfigError(
            f"max_batch_size is a number of rows, or 0 for no batching, not {max_batch_size!r}."
        )
    folder = Path(path)
    check_replaceable(folder, FILES, files_behind(model, inputs))
    source, inputs = tracing.compiled(model, inputs)
    _check_source(source, max_new_tokens)
    method = "generate" if is_generator(source) else "forward"
    trials = [call for call in trial_calls(source, inputs) if call.method == "forward"]
    feeds, constants = _split(source, method, trials)
    constants |= {} if max_new_tokens is None else {"max_new_tokens": max_new_tokens}
    source = models.private_copy(source)
    results = [Reference(source).case(Call(method, (), feed | constants)).expected for feed in feeds]
    if not flat(results[0]):
        raise ModelError("This model gives no tensor, so there is nothing for Triton to send.")

    content = archives.archive_of(with_flat_forward(source, method, constants, results[0]), extra_files)
    with torch.inference_mode():
        written = archives.load(io.BytesIO(content))
    cases = [
        Case(Call("forward", tuple(feed.values()), {}), tuple(flat(result)))
        for feed, result in zip(feeds, results, strict=True)
    ]
    sqnr = check(RUNTIME, lambda call: _as_triton(written, call), cases)

    free, resized = _free_axes(written, cases)
    cases += resized
    if max_batch_size and not _has_batch(written, cases, free, compares=method == "forward"):
        notify("The first axes of this model's tensors are not a batch of separate rows, so batching is off.")
        max_batch_size = 0
    keys = ["tokens"] if method == "generate" else keyed_outputs(results[0], ())
    taken = [
        Port(name, x.dtype, tuple(ANY_SIZE if (name, axis) in free else n for axis, n in enumerate(x.shape)))
        for name, x in feeds[0].items()
    ]
    given = _outputs(keys, cases, is_ragged=method == "generate")
    config = config_text(taken, given, max_batch_size, needs(written).optimizer)
    write_folder(folder, {_CONFIG: config.encode(), _MODEL: content})
    return TritonExport(
        len(content), tuple(feeds[0]), tuple(port.name for port in given), max_batch_size, sqnr
    )


def describe(export: TritonExport) -> list[str]:
    batching = f"batches of up to {export.max_batch_size}" if export.max_batch_size else "no batching"
    return [f"inputs {', '.join(export.inputs)}; outputs {', '.join(export.outputs)}; {batching}"]


def _check_source(source: ScriptModule, max_new_tokens: int | None) -> None:
    if manifest.kind_of(source) is manifest.ModelKind.PREPARED:
        raise ModelError("This model still has observers. Pass it through jitquant.quantize first.")
    if (engine := engines.engine_of(source)) not in _ENGINES:
        raise ModelError(
            f"This model needs the {engine} engine, which Triton cannot select. Quantize it for server, "
            "turbo or portable."
        )
    if max_new_tokens is not None and not is_generator(source):
        raise ConfigError("max_new_tokens applies only to a generator.")


def _split(
    source: ScriptModule, method: str, trials: Sequence[Call]
) -> tuple[list[dict[str, Tensor]], dict[str, Any]]:
    """Each call's tensors in the order of the parameters, and the one value of every other argument."""
    positions, signature = signature_of(source, "forward").positions, signature_of(source, method)
    defaults = {each.name: each.default for each in signature.arguments if each.default is not REQUIRED}
    calls = [defaults | dict(zip(positions, call.args, strict=False)) | call.kwargs for call in trials]
    if not calls:
        raise CalibrationError("Triton calls only forward, so give samples for that.")
    # A tensor with no axis is no input, as Triton cannot send one.
    names = [name for name in signature.positions if torch.is_tensor(x := calls[0][name]) and x.dim()]
    constants = {name: value for name, value in calls[0].items() if name not in names}
    for name, value in constants.items():
        holds_tensors = not torch.is_tensor(value) and any(True for _ in tensors_in(value))
        if holds_tensors or any(repr(call[name]) != repr(value) for call in calls):
            raise ModelError(
                f"Triton sends only tensors, so {name} must be one with an axis, or a plain value that is "
                "the same in every sample."
            )
    if not names:
        raise ModelError("Triton needs a model that takes at least one tensor.")
    return [{name: call[name] for name in names} for call in calls], constants


def _as_triton(written: ScriptModule, call: Call) -> Any:
    with torch.inference_mode(), torch.jit.optimized_execution(needs(written).optimizer):
        return call.copy().apply(written)


def _free_axes(written: ScriptModule, cases: Sequence[Case]) -> tuple[set[Axis], list[Case]]:
    """The axes along which the model takes other sizes, and cases of such sizes."""
    resizer = Resizer(Reference(written), [case.call for case in cases])
    groups = resizer.groups(resizer.sizes)
    return resizer.varying.union(*(group.axes for group in groups)), resizer.other_cases(groups)


def _has_batch(written: ScriptModule, cases: Sequence[Case], free: Collection[Axis], compares: bool) -> bool:
    """Whether Triton may join requests along each input's first axis, and cut each output along its own."""
    if any((name, 0) not in free for name in named_tensors(written, cases[0].call)):
        return False
    if any(len({x.shape[:1] for x in (*case.call.args, *case.expected)}) > 1 for case in cases):
        return False
    if not compares:
        return True
    # A request follows another that differs from it, as time might run along that axis.
    first = cases[0]
    other = next((case for case in cases[1:] if _row_shapes(case) == _row_shapes(first)), first)
    joined = tuple(map(torch.cat, zip(other.call.args, first.call.args, strict=True)))

    def after_other(call: Call) -> Any:
        return tuple(x[-len(call.args[0]) :] for x in _as_triton(written, Call("forward", joined, {})))

    try:
        check(RUNTIME, after_other, [first], thresholds.USABLE.sqnr)
    except VerificationError:
        return False
    return True


def _row_shapes(case: Case) -> list[torch.Size]:
    return [x.shape[1:] for x in case.call.args]


def _outputs(keys: Sequence[str], cases: Sequence[Case], is_ragged: bool) -> list[Port]:
    ports = []
    for index, key in enumerate(keys):
        tensors = [case.expected[index] for case in cases]
        if len({x.dim() for x in tensors}) > 1:
            raise ModelError(f"An output has one rank in Triton, and that of {key} changes with the input.")
        sizes = (set(each) for each in zip(*(x.shape for x in tensors), strict=True))
        shape = tuple(ANY_SIZE if is_ragged or len(seen) > 1 or 0 in seen else seen.pop() for seen in sizes)
        ports.append(Port(output_name(key, index), tensors[0].dtype, shape))
    return ports
