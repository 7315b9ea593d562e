"""Torch's TorchScript entry points, by the names that they have in every supported torch.

Torch 2.16 took ``script``, ``trace``, ``load`` and others out of ``torch.jit``, and kept them in the private
modules that always defined them. Ruff refuses both spellings in every other file.
"""

import os
from typing import Any, BinaryIO

from torch.jit import ScriptModule, _freeze, _recursive, _script, _serialization, _state, _trace, frontend

from .notices import quiet

FrontendError = frontend.FrontendError
get_jit_def = frontend.get_jit_def
OrderedModuleDict = _script.OrderedModuleDict
wrap_cpp_module = _recursive.wrap_cpp_module
# The TorchScript type of each Python class that has been compiled.
script_classes: dict[type, Any] = _state._script_classes


def script(source: Any, frames_up: int = 0) -> Any:
    """A compiled module, function or class. A class finds its names ``frames_up`` frames above the caller."""
    with quiet():
        return _script.script(source, _frames_up=frames_up + 1)


def trace(source: Any, example_inputs: Any = None, **options: Any) -> Any:
    with quiet():
        return _trace.trace(source, example_inputs, **options)


def load(file: str | os.PathLike[str] | BinaryIO, map_location: str | None = None) -> ScriptModule:
    with quiet():
        loaded: ScriptModule = _serialization.load(file, map_location)
    return loaded


def freeze(module: ScriptModule, **options: Any) -> ScriptModule:
    with quiet():
        frozen: ScriptModule = _freeze.freeze(module, **options)
    return frozen
