"""Turns a compiled module back into an eager one, for code that expects Python classes."""

import copy
import inspect
import sys
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.jit import ScriptModule

from ..config.rules import qualified_name
from ..passes.bridge import introspection
from ..passes.bridge.assembler import SlotRole
from ..passes.errors import ModelError
from ..passes.ir import types
from ..qconfig import QConfig

_QSCHEMES = ("per_tensor_affine", "per_channel_affine", "per_tensor_symmetric", "per_channel_symmetric")


def rebuild(
    compiled: ScriptModule, path: str, cls: type | None = None, known: Iterable[type] = ()
) -> nn.Module:
    """An eager module with copies of the attributes. No ``__init__`` runs, and nothing is imported."""
    known, name = list(known), introspection.class_name(compiled)
    cls = cls or introspection.python_class(compiled) or _find_class(name, known)
    if cls is None:
        raise ModelError(
            f"{path} cannot be rebuilt as an eager module, because its class {name} cannot be found. "
            "Import the module that defines it first, or quantize the eager model."
        )
    module: nn.Module = object.__new__(cls)
    nn.Module.__init__(module)
    for constant in _constants(cls):
        if hasattr(compiled, constant):
            setattr(module, constant, getattr(compiled, constant))
        elif cls.__module__.startswith("torch.nn."):
            raise ModelError(
                f"{path} cannot be rebuilt as an eager {cls.__name__}, because it has no {constant}. A "
                "trace drops such settings; script the model instead, or quantize the eager model."
            )
    for child_name, child in introspection.children(compiled).items():
        module.add_module(child_name, rebuild(child, f"{path}.{child_name}", known=known))
    _copy_attributes(compiled, module)
    if isinstance(module, nn.RNNBase):
        module._init_flat_weights()
    return module


def with_state_of(template: nn.Module, compiled: ScriptModule) -> nn.Module:
    """A copy of the eager module that ``compiled`` was made from, in the state that it has now."""
    result = copy.deepcopy(template)
    parts = dict(compiled.named_modules(remove_duplicate=False))
    for path, module in result.named_modules():
        if path in parts and not isinstance(module, ScriptModule):
            _copy_attributes(parts[path], module)
    return result


def qconfig_of(activation: ScriptModule, weight: ScriptModule) -> QConfig:
    """A qconfig that makes eager copies of two compiled observers."""
    return QConfig(*(partial(copy.deepcopy, rebuild(each, "An observer")) for each in (activation, weight)))


def _find_class(name: str, known: list[type]) -> type | None:
    module, _, short = name.rpartition(".")
    imported = getattr(sys.modules.get(module or "__main__"), short, None)
    candidates = [cls for cls in (*known, imported) if isinstance(cls, type) and issubclass(cls, nn.Module)]
    return next((cls for cls in candidates if qualified_name(cls) == name), None)


def _constants(cls: type) -> list[str]:
    hints = [item for base in cls.__mro__ for item in inspect.get_annotations(base).items()]
    return [*getattr(cls, "__constants__", ()), *(name for name, hint in hints if "Final" in str(hint))]


def _copy_attributes(compiled: ScriptModule, module: nn.Module) -> None:
    for name, slot in introspection.attributes(compiled).items():
        saved = slot.value
        value = saved.detach().clone() if isinstance(saved, torch.Tensor) else copy.deepcopy(saved)
        if slot.role is SlotRole.PARAMETER:
            module._parameters[name] = None if value is None else nn.Parameter(value, saved.requires_grad)
        elif slot.role is SlotRole.BUFFER:
            module._buffers[name] = value
        elif not isinstance(getattr(module, name, None), torch.dtype | torch.qscheme | torch.memory_format):
            setattr(module, name, _decoded(name, value))


def _decoded(name: str, value: Any) -> Any:
    """An attribute's Python value. TorchScript keeps dtypes and qschemes as integers."""
    if name == "dtype" and type(value) is int:
        return types.dtype_of_code(value)
    if name == "qscheme" and type(value) is int and value < len(_QSCHEMES):
        return getattr(torch, _QSCHEMES[value])
    return value
