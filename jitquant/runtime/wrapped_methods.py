"""Wraps the methods of one module object in Python code. The wrappers are not saved."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn


class _Wrapped(functools.partial[Any]):
    """A wrapper that forwards the method's attributes, such as a ScriptMethod's graph."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.args[0], name)


def wrap_methods(model: nn.Module, names: Iterable[str], around: Callable[..., Any]) -> None:
    """Replace each named method with ``around(method, *args, **kwargs)``."""
    vars(model).update({name: _Wrapped(around, getattr(model, name)) for name in names})
