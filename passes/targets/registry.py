"""Finds a target by name."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from .. import custom_calls
from ..errors import ConfigError
from ..planning.request import Scheme
from . import server
from .engines import ENGINES, engine_target
from .packing import active_engine as active_engine
from .reference import REFERENCE
from .target import Kernel, Target

_FACTORIES: dict[str, Callable[[], Target]] = {
    **{name: partial(engine_target, name) for name in ("portable", *ENGINES)},
    "server": server.server_target,
    "reference": lambda: REFERENCE,
}
_AMENDMENTS: dict[str, list[tuple[tuple[str, Scheme], Callable[[Any], Kernel]]]] = {}


def names() -> list[str]:
    return ["auto", *_FACTORIES]


def find(name: str) -> Target:
    if name == "auto":
        name = "server" if server.is_available() else "qnnpack"
    if name not in _FACTORIES:
        raise ConfigError(f"There is no target {name!r}. Choose one of: {', '.join(names())}.")
    target = _FACTORIES[name]()
    if not target.lowers:
        return target
    kernels = {**target.kernels, (custom_calls.ENTRY.name, Scheme.STATIC): custom_calls.kernel(target)}
    for key, change in _AMENDMENTS.get(name, ()):
        kernels[key] = change(kernels.get(key))
    return replace(target, kernels=kernels)


def register(target: Target) -> None:
    _FACTORIES[target.name] = lambda: target
    _AMENDMENTS.pop(target.name, None)


def amend(name: str, key: tuple[str, Scheme], change: Callable[[Any], Kernel]) -> None:
    """``change`` is given the target's kernel for ``key``, or None, and returns the one to use."""
    _AMENDMENTS.setdefault(name, []).append((key, change))
