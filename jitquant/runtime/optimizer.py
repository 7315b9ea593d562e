"""Keeps TorchScript's optimizer away from a result.

It finds nothing to gain in one, and stalls each method's first two calls: for seconds in a generator. Torch
has no switch for one module, only one for the calling thread.
"""

from typing import Any

import torch
from torch.jit import ScriptModule

from ..passes.bridge import introspection
from .calls import needs


class _Unoptimized:
    """Stands in for a ScriptMethod."""

    def __init__(self, method: Any) -> None:
        self._method = method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.jit.optimized_execution(False):
            return self._method(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._method, name)


def bypass_optimizer(result: ScriptModule) -> None:
    if not needs(result).optimizer:
        for name in introspection.method_names(result):
            vars(result)[name] = _Unoptimized(getattr(result, name))
