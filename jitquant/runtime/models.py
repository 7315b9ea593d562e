"""Takes a model in whichever form the user has it, and runs it."""

import copy
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.jit import ScriptModule
from torch.utils._pytree import tree_map_only

from ..passes import torchscript
from ..passes.backend.packing import using_engine
from ..passes.errors import CalibrationError, ModelError, last_line
from ..passes.notices import quiet
from . import archives
from .calls import Call, describe
from .devices import on_cpu
from .dynamo import uncompiled
from .engines import engine_of

Model = torch.nn.Module | str | os.PathLike[str]


class NotScriptable(ModelError):
    """TorchScript cannot compile the module, but tracing may still work."""


def compiled(model: Model) -> ScriptModule:
    """The model in TorchScript and on the CPU. That is a copy if the model is on another device."""
    if isinstance(model, ScriptModule):
        return on_cpu(model)
    if isinstance(model, str | os.PathLike):
        return archives.load(Path(model))
    if not isinstance(model, torch.nn.Module):
        raise ModelError(
            f"The model must be a ScriptModule, an nn.Module or the path of a TorchScript archive, "
            f"not a {type(model).__name__}."
        )
    module: ScriptModule = scripted(model)
    return on_cpu(module)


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
