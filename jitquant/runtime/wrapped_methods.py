"""Puts Python code around the methods of one module object. A saved file has none of it."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn


class _Wrapped(functools.partial[Any]):
    """It still has the attributes of the method, such as a ScriptMethod's graph."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.args[0], name)


def wrap_methods(model: nn.Module, names: Iterable[str], around: Callable[..., Any]) -> None:
    """Make each call of these methods one of ``around(method, *args, **kwargs)``."""
    vars(model).update({name: _Wrapped(around, getattr(model, name)) for name in names})
