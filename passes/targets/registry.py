"""Finds a target by name."""

from collections.abc import Callable
from functools import partial

import torch

from ..errors import ConfigError
from . import server
from .engines import ENGINES, engine_target
from .reference import REFERENCE
from .target import Target

_FACTORIES: dict[str, Callable[[], Target]] = {
    **{name: partial(engine_target, name) for name in ("portable", *ENGINES)},
    "server": server.server_target,
    "reference": lambda: REFERENCE,
}


def names() -> list[str]:
    return ["auto", *_FACTORIES]


def active_engine() -> str:
    return str(torch.backends.quantized.engine)


def find(name: str) -> Target:
    if name == "auto":
        name = "server" if server.is_available() else "qnnpack"
    if name not in _FACTORIES:
        raise ConfigError(f"There is no target {name!r}. Choose one of: {', '.join(names())}.")
    return _FACTORIES[name]()
