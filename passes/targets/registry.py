"""Finds a target by name."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..backend.custom_kernel import kernel
from ..backend.deployment import THIS_TORCH, Runtime, show_version
from ..backend.library import Library
from ..backend.packing import active_engine as active_engine
from ..backend.reference_target import REFERENCE
from ..backend.target import Kernel, Target
from ..errors import ConfigError
from ..ir import namespaces
from ..program import custom_calls
from ..quant.precision import Scheme
from . import server, turbo, xnnpack
from .engines import ENGINES, engine_target


def _for_engine(name: str) -> Callable[[Runtime], Target]:
    return lambda runtime: engine_target(name)


_FACTORIES: dict[str, Callable[[Runtime], Target]] = {
    **{name: _for_engine(name) for name in ("portable", *ENGINES)},
    "server": server.server_target,
    "turbo": turbo.turbo_target,
    xnnpack.NAME: lambda runtime: xnnpack.XNNPACK,
    "reference": lambda runtime: REFERENCE,
}
_AMENDMENTS: dict[str, list[tuple[tuple[str, Scheme], Callable[[Any], Kernel]]]] = {}

namespaces.declare((*server.NAMESPACES, *turbo.NAMESPACES))


def names() -> list[str]:
    return ["auto", *_FACTORIES]


def find(name: str, runtime: Runtime = THIS_TORCH) -> Target:
    if name == "auto":
        name = _best_for(runtime)
    if name not in _FACTORIES:
        raise ConfigError(f"There is no target {name!r}. Choose one of: {', '.join(names())}.")
    target = _FACTORIES[name](runtime)
    _check(target, runtime)
    if not target.lowers:
        return target
    kernels = {**target.kernels, (custom_calls.OP_DEF.name, Scheme.STATIC): kernel(target)}
    for key, change in _AMENDMENTS.get(name, ()):
        kernels[key] = change(kernels.get(key))
    return replace(target, kernels=kernels)


def library_of(name: str) -> Library | None:
    """The library of a target, if there is such a target and it has one."""
    return _FACTORIES[name](THIS_TORCH).library if name in _FACTORIES else None


def _best_for(runtime: Runtime) -> str:
    # On Arm, torch starts with the onednn engine on Linux and with none or qnnpack elsewhere.
    return "server" if server.is_available() and runtime.has(server.OLDEST_TORCH) else "portable"


def _check(target: Target, runtime: Runtime) -> None:
    if target.quantized_dtypes and not runtime.quantized_dtypes:
        raise ConfigError(
            f"The {target.name} target is built on torch's quantized dtypes. Only the server target, "
            "turbo, or one of your own, can do with quantized_dtypes=False."
        )
    if not runtime.has(target.oldest_torch):
        raise ConfigError(
            f"The {target.name} target needs torch {show_version(target.oldest_torch)} or later. "
            "docs/reference/targets.md has the oldest torch for each target."
        )


def register(target: Target) -> None:
    namespaces.declare(target.namespaces)
    _FACTORIES[target.name] = lambda runtime: target
    _AMENDMENTS.pop(target.name, None)


def amend(name: str, key: tuple[str, Scheme], change: Callable[[Any], Kernel]) -> None:
    """Change a target's kernel for ``key``. ``change`` is given it, or None, and returns the one to use."""
    _AMENDMENTS.setdefault(name, []).append((key, change))
