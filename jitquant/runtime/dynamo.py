"""Undoes ``torch.compile``, whose wrappers can be neither scripted nor traced."""

import contextlib
import copy
import sys
from typing import Any

import torch
from torch import nn


def uncompiled(module: Any) -> Any:
    """The module without any wrapper, at any depth. It shares its weights, and ``module`` is not changed."""
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        return module
    if isinstance(inner := dict(module.named_children()).get("_orig_mod"), nn.Module):
        return uncompiled(inner)
    parts = {name: part if part is None else uncompiled(part) for name, part in module._modules.items()}
    if all(part is module._modules[name] for name, part in parts.items()) and not module._compiled_call_impl:
        return module
    # A copy leaves out what Module.compile has set.
    plain = copy.copy(module)
    plain._modules = parts
    return plain


def eagerly() -> contextlib.AbstractContextManager[Any]:
    """A context in which compiled functions run eagerly."""
    # Nothing is compiled unless the compiler was imported, which takes seconds.
    is_loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_loaded else contextlib.nullcontext()
