"""Takes a model in whichever form the user has it, and writes results safely."""

import copy
import os
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.jit import ScriptModule
from torch.utils._pytree import tree_map_only

from ..passes.backend.packing import using_engine
from ..passes.bridge import devices
from ..passes.errors import CalibrationError, ModelError
from ..passes.notices import acknowledge_quantized_dtypes, quiet
from ..passes.program import manifest
from ..passes.targets import registry
from . import libraries
from .calls import Call, describe, last_line
from .formats import damage_in, is_archive, what_it_is_instead

Model = torch.nn.Module | str | os.PathLike[str]


class NotScriptable(ModelError):
    """``torch.jit.script`` refuses the module, which may yet be traced."""


def compiled(model: Model) -> ScriptModule:
    if isinstance(model, ScriptModule):
        return model
    if isinstance(model, str | os.PathLike):
        return load(Path(model))
    if not isinstance(model, torch.nn.Module):
        raise ModelError(
            f"The model must be a ScriptModule, an nn.Module or the path of a TorchScript archive, "
            f"not a {type(model).__name__}."
        )
    try:
        with quiet():
            # The compiler reads every attribute, deprecated or not.
            warnings.simplefilter("ignore", FutureWarning)
            scripted: ScriptModule = torch.jit.script(model)
    except Exception as error:
        raise NotScriptable(
            f"torch.jit.script cannot compile this {type(model).__name__}, and there are no samples to trace "
            "it on. Give some, or trace it with "
            f"torch.jit.trace(model, example) and pass the result. The compiler said: {error}"
        ) from error
    return scripted


def load(path: Path) -> ScriptModule:
    """An archive, on the CPU. A result of ours gets the kernel library and the engine that it needs."""
    if not path.is_file():
        raise ModelError(f"There is no model file at {path}. Check the path.")
    if damage := damage_in(path):
        raise ModelError(f"{path} {damage}")
    if not is_archive(path):
        raise ModelError(f"{path} {what_it_is_instead(path)}")
    unknown = libraries.load_for(path)
    try:
        model = _load(path, None)
    except ModelError as error:
        if unknown:
            raise ModelError(f"{path} {libraries.remedy(unknown[0])}") from error
        raise
    if engine_of(model) not in (None, registry.active_engine()):
        model = _load(path, engine_of(model))
    devices.name_only_the_cpu(model)
    return model


def _load(path: Path, engine: str | None) -> ScriptModule:
    acknowledge_quantized_dtypes()
    with quiet(), using_engine(engine):
        try:
            model: ScriptModule = torch.jit.load(path, map_location="cpu")
        except (RuntimeError, ValueError, OSError, MemoryError, IndexError) as error:
            raise ModelError(f"{path} cannot be loaded: {str(error).strip()}") from error
    return model


def engine_of(model: ScriptModule) -> str | None:
    """The engine that a result of ours must be loaded and run under, if it needs a certain one."""
    target = target_of(model)
    return registry.find(target).engine if target and target in registry.names() else None


def target_of(model: ScriptModule) -> str | None:
    target: str | None = manifest.read(model).get("plan", {}).get("target")
    return target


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
    # A result may be the model's own state, which the next call changes.
    return tree_map_only(torch.Tensor, torch.clone, result)


def archive_of(model: ScriptModule, extra: dict[str, bytes] | None = None) -> bytes:
    with quiet():
        archive: bytes = model.save_to_buffer(_extra_files=extra or {})
    return archive


def extra_files(path: Path) -> dict[str, bytes]:
    """What was saved beside the model with ``_extra_files``."""
    if not zipfile.is_zipfile(path):
        return {}
    with zipfile.ZipFile(path) as archive:
        parts = {name: name.split("/", 2) for name in archive.namelist()}
        return {
            p[2]: archive.read(name) for name, p in parts.items() if len(p) == 3 and p[1] == "extra" and p[2]
        }
