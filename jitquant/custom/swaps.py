"""Finds a model's custom modules, and makes their observed forms."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.jit import ScriptModule

from ..config import Rule
from ..config.qconfigs import to_request
from ..config.rules import covers, is_named, is_qconfig, nearest, qualified_name
from ..observers import HistogramObserver
from ..passes.bridge import introspection
from ..passes.bridge.assembler import is_raw_module, wrap
from ..passes.bridge.source import Source
from ..passes.errors import ConfigError, ModelError
from ..passes.notices import notify, quiet
from ..passes.program import manifest
from ..passes.quant.precision import Precision, Scheme
from ..qconfig import (
    QConfig,
    default_per_channel_weight_observer,
    float16_dynamic_qconfig,
    per_channel_dynamic_qconfig,
)
from ..runtime.devices import on_cpu
from .mappings import Classes, CustomModules, check_complete, known_classes
from .rebuild import qconfig_of, rebuild

# Automatic layers give full 8-bit activations, so the weights must have 7 bits to avoid saturation.
_STATIC = QConfig(HistogramObserver, default_per_channel_weight_observer.with_args(reduce_range=True))
_BY_SCHEME = {
    "static": _STATIC,
    "float16": float16_dynamic_qconfig,
    **{each.value: per_channel_dynamic_qconfig for each in Precision if each.scheme is Scheme.DYNAMIC},
}


@dataclass(frozen=True)
class Swap:
    """One custom module. ``observed`` is eager, and has seen no data."""

    path: str
    float_name: str
    observed: nn.Module
    quantized: Any
    qconfig: Any
    is_static: bool


def find_swaps(
    model: nn.Module,
    given: CustomModules | None,
    rules: Sequence[Rule],
    calibrated: bool,
    dynamic: bool = False,
) -> list[Swap]:
    """The outermost custom modules that ``rules`` ask to quantize. The others are ordinary modules."""
    if not (known := known_classes(given)):
        return []
    modules, names = _modules(model)
    content = manifest.read(model) if isinstance(model, ScriptModule) else {}
    inlined = content.get("classes", {}).values() if content.get("stage") == manifest.ModelKind.FLOAT else ()
    for key in (key for key in known if any(is_named(name, key) for name in inlined)):
        notify(f"The model is one flat graph, as an exported one is, so {key} is quantized as its ops are.")
    for key in given or ():
        if isinstance(key, str) and not any(is_named(name, key) for name in (*names.values(), *inlined)):
            hint = nearest(key, names.values())
            notify(f"The model has no custom module {key}. The nearest names are: {hint}.")
    swaps: list[Swap] = []
    for path, module in modules.items():
        classes = next((classes for key, classes in known.items() if is_named(names[path], key)), None)
        if classes is None or any(path.startswith(f"{swap.path}.") for swap in swaps):
            continue
        if (qconfig := _qconfig(path, names, rules, calibrated)) is None:
            continue
        check_complete(names[path], classes)
        if not path:
            raise ModelError(
                f"The model itself is the custom module {names[path]}. Wrap it in nn.Sequential."
            )
        if is_raw_module(qconfig.activation):
            qconfig = qconfig_of(wrap(qconfig.activation), wrap(qconfig.weight))
        is_static = to_request(qconfig, dynamic).scheme is Scheme.STATIC
        if is_static and not calibrated:
            raise ConfigError(f"The custom module {path} has a static qconfig, which needs calibration data.")
        eager = _eager(on_cpu(module), path, classes, [c.source for c in known.values() if c.source])
        observed = construct(classes.observed, "from_float", with_qconfig(eager, qconfig), path)
        swaps.append(Swap(path, names[path], observed, classes.quantized, qconfig, is_static))
    return swaps


def with_observed(model: nn.Module, swaps: Sequence[Swap]) -> nn.Module:
    """An eager model with the observed modules in place, as the float ones need not be scriptable."""
    if isinstance(model, ScriptModule) or not swaps:
        return model
    modules = dict(model.named_modules())
    kept = {id(tensor): tensor for tensor in model.parameters()}
    return copy.deepcopy(model, kept | {id(modules[s.path]): s.observed for s in swaps})


def with_qconfig(module: nn.Module, qconfig: Any) -> nn.Module:
    """The module, with the qconfig on it and on each part that has none, for torch's ``from_float``."""
    for part in module.modules():
        if part is module or not hasattr(part, "qconfig"):
            vars(part)["qconfig"] = qconfig
    return module


def construct(cls: Any, method: str, module: nn.Module, path: str) -> nn.Module:
    try:
        with quiet():
            made = getattr(cls, method)(module)
    except Exception as error:
        raise ConfigError(f"{cls.__name__}.{method} raised for {path}: {error!r}") from error
    if not isinstance(made, nn.Module):
        raise ConfigError(f"{cls.__name__}.{method} must return a module, not {made!r}.")
    return made.eval()


def _modules(model: nn.Module) -> tuple[dict[str, nn.Module], dict[str, str]]:
    """Each module under its first path, and the class name at every path."""
    everywhere = dict(model.named_modules(remove_duplicate=False))
    if isinstance(model, ScriptModule):
        source = Source(model)
        modules = {m.path: everywhere[m.path] for m in source.modules() if m.path == m.home}
        return modules, source.module_classes()
    return dict(model.named_modules()), {path: _class_name(module) for path, module in everywhere.items()}


def _class_name(module: nn.Module) -> str:
    if isinstance(module, ScriptModule):
        return introspection.class_name(module)
    return qualified_name(type(module))


def _qconfig(path: str, names: dict[str, str], rules: Sequence[Rule], calibrated: bool) -> Any:
    by_module = [rule for rule in rules if not {"op", "method", "name"} & set(rule.selectors)]
    use = next((rule.use for rule in reversed(by_module) if covers(rule, path, names)), None)
    if use == "auto":
        # Without data, nothing tells whether the quantized class would take floats.
        return _STATIC if calibrated else None
    return use if is_qconfig(use) else _BY_SCHEME.get(use or "")


def _eager(module: nn.Module, path: str, classes: Classes, known: list[type]) -> nn.Module:
    if not isinstance(module, ScriptModule):
        return copy.deepcopy(module).eval()
    # For a class known by name only, a bare module with the same attributes is all that from_float needs.
    bare = type(module.original_name, (nn.Module,), {})
    with quiet(), torch.no_grad():
        cls = classes.source or introspection.python_class(module) or bare
        return rebuild(module, path, cls, known).eval()
