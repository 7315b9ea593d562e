"""The classes that replace a custom module. They are registered for the process, or given to one call."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..config.rules import qualified_name
from ..passes.errors import ConfigError

# From a float class, or its qualified name, to its observed class and its quantized class.
CustomModules = Mapping[Any, tuple[type, type]]

_OBSERVED: dict[type | str, type] = {}
_QUANTIZED: dict[type | str, type] = {}


@dataclass(frozen=True)
class Classes:
    """``source`` is None for a float class that is known by name only."""

    source: type | None = None
    observed: Any = None
    quantized: Any = None


def register_observed_custom_module_mapping(float_class: type | str, observed_class: type | None) -> None:
    """Have preparation replace ``float_class`` by ``observed_class.from_float(module)``. None undoes this."""
    _register(_OBSERVED, float_class, observed_class, "from_float")


def register_quantized_custom_module_mapping(float_class: type | str, quantized_class: type | None) -> None:
    """Have conversion put ``quantized_class.from_observed(module)`` in its place. None undoes this."""
    _register(_QUANTIZED, float_class, quantized_class, "from_observed")


def _register(table: dict[type | str, type], key: type | str, cls: type | None, method: str) -> None:
    if not (isinstance(key, str) or (isinstance(key, type) and issubclass(key, nn.Module))):
        raise ConfigError(f"A custom module is given by its class or its qualified name, not as {key!r}.")
    if cls is None:
        table.pop(key, None)
    elif callable(getattr(cls, method, None)):
        table[key] = cls
    else:
        raise ConfigError(f"{getattr(cls, '__name__', cls)} needs a class method {method}(cls, module).")


def known_classes(given: CustomModules | None) -> dict[str, Classes]:
    """By the float class's qualified name. What is given to the call outranks what is registered."""
    observed, quantized = dict(_OBSERVED), dict(_QUANTIZED)
    if not isinstance(given, Mapping | None):
        raise ConfigError(f"custom_modules is a dict {{Float: (Observed, Quantized)}}, not {given!r}.")
    for key, pair in (given or {}).items():
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(pair)):
            raise ConfigError(f"custom_modules needs both classes for {_name(key)}: (Observed, Quantized).")
        _register(observed, key, pair[0], "from_float")
        _register(quantized, key, pair[1], "from_observed")
    sources = {_name(key): key for key in (*observed, *quantized) if isinstance(key, type)}
    first, second = ({_name(key): cls for key, cls in table.items()} for table in (observed, quantized))
    return {name: Classes(sources.get(name), first.get(name), second.get(name)) for name in first | second}


def check_complete(name: str, classes: Classes) -> None:
    for role in ("observed", "quantized"):
        if getattr(classes, role) is None:
            raise ConfigError(
                f"The custom module {name} has no {role} class. It needs both: call "
                f"register_{role}_custom_module_mapping too, or pass custom_modules=."
            )


def _name(key: object) -> str:
    if isinstance(key, type):
        return qualified_name(key)
    return str(key).removeprefix("__torch__.").removeprefix("__main__.")
