"""Takes a model in whichever form the user has it, and runs it."""

import copy
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.jit import ScriptModule
from torch.utils._pytree import tree_map_only

from ..passes import torchscript
from ..passes.backend.packing import using_engine
from ..passes.errors import CalibrationError, ModelError, last_line
from ..passes.notices import quiet
from . import archives, exported, pt2_files
from .archive_formats import File, is_pt2
from .calls import Call, describe
from .devices import on_cpu
from .dynamo import uncompiled
from .engines import engine_of

Model = torch.nn.Module | ExportedProgram | str | os.PathLike[str]


class NotScriptable(ModelError):
    """TorchScript cannot compile the module, but tracing may still work."""


def compiled(model: Model, samples: Any = None) -> ScriptModule:
    """The model in TorchScript and on the CPU. That is a copy if the model is on another device.

    What is read from an exported program is checked against it, with the help of any ``samples``.
    """
    if isinstance(model, ScriptModule):
        return on_cpu(model)
    if isinstance(model, str | os.PathLike):
        return _from_file(Path(model), samples)
    if exported.is_exported(model):
        return exported.compiled(model, samples)
    if not isinstance(model, torch.nn.Module):
        raise ModelError(
            "The model must be a ScriptModule, an nn.Module, an ExportedProgram, or the path of a "
            f"TorchScript archive or a .pt2 file, not a {type(model).__name__}."
        )
    module: ScriptModule = scripted(model)
    return on_cpu(module)


def _from_file(path: Path, samples: Any) -> ScriptModule:
    if not is_pt2(path):
        return archives.load(path)
    return exported.compiled(pt2_files.load_program(path), samples, pt2_files.stored_manifest(path))


def load(file: File) -> Any:
    """What runs a file in its own runtime: a ScriptModule, an exported module or AOTInductor's runner."""
    if not is_pt2(file):
        return archives.load(file)
    if pt2_files.is_package(file):
        return pt2_files.load_package(file)
    return exported.module_of(pt2_files.load_program(file), pt2_files.stored_manifest(file))


def scripted(source: Any, frames_up: int = 0) -> Any:
    """A compiled module, function or class. A class finds its names ``frames_up`` frames above the caller."""
    try:
        with quiet():
            # The compiler reads every attribute, deprecated or not.
            warnings.simplefilter("ignore", FutureWarning)
            return torchscript.script(uncompiled(source), frames_up + 1)
    except Exception as error:
        raise NotScriptable(
            f"TorchScript cannot compile {getattr(source, '__name__', f'this {type(source).__name__}')}. "
            "Trace it with jitquant.trace(model, example), or give the module and some samples to "
            f"jitquant.quantize, which traces it and checks the trace. The compiler said: {error}"
        ) from error


def private_copy(model: ScriptModule) -> ScriptModule:
    """A copy in evaluation mode, which may be run without changing the model's state."""
    with quiet(), using_engine(engine_of(model)):
        return copy.deepcopy(model).eval()


def run(model: ScriptModule, call: Call, failure: str) -> Any:
    """The call's result, under the model's engine. ``failure`` starts the message if it raises."""
    try:
        with using_engine(engine_of(model)):
            result = call.on(model)
    except Exception as error:
        raise CalibrationError(
            f"{failure} ({describe([call.args, call.kwargs])}): {last_line(error)}"
        ) from error
    # A result may alias the model's state, which the next call changes.
    return tree_map_only(torch.Tensor, torch.clone, result)
