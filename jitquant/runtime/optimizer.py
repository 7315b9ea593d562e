"""Turns TorchScript's optimizer off for a quantized model.

The optimizer gains nothing there, and stalls each method's first two calls: for seconds in a generator. Torch
has no switch for one module, only one for the calling thread.
"""

from typing import Any

import torch
from torch.jit import ScriptModule

from ..passes.bridge import introspection
from .calls import needs
from .wrapped_methods import wrap_methods


def bypass_optimizer(result: ScriptModule) -> None:
    if not needs(result).optimizer:
        wrap_methods(result, introspection.method_names(result), _unoptimized)


def _unoptimized(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    with torch.jit.optimized_execution(False):
        return method(*args, **kwargs)
