"""Reads each form of configuration as a list of rules."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from ..passes.errors import ConfigError
from .recipes import load_recipe
from .rules import Rule, is_qconfig

# Rules, a qconfig_dict, a recipe's path, a qconfig or a QConfigMapping. The last two are duck-typed.
Config = Iterable[Rule] | Rule | Mapping[str, Any] | str | os.PathLike[str] | Any

_SECTIONS = ("object_type", "module_name_regex", "module_name", "module_name_object_type_order")


class OptionalRule(Rule):
    """A rule that need not match any op. Torch's default QConfigMappings have one for dozens of types."""


def as_rules(config: Config) -> list[Rule]:
    if config is None:
        return []
    if isinstance(config, str | os.PathLike):
        return load_recipe(config)
    if isinstance(config, Rule):
        return [config]
    if hasattr(config, "global_qconfig") and hasattr(config, "to_dict"):
        return _of_sections(config.to_dict())
    if isinstance(config, Mapping):
        has_sections = any(isinstance(config.get(section), list) for section in _SECTIONS)
        return _of_sections(config) if has_sections else _of_paths(config)
    if is_qconfig(config):
        return [Rule(config)]
    rules: list[Any] = list(config) if isinstance(config, Iterable) else [config]
    if invalid := [rule for rule in rules if not isinstance(rule, Rule)]:
        raise ConfigError(
            "A configuration is a list of jitquant.Rule, a dict from module path to qconfig, a "
            f"QConfigMapping or the path of a recipe file; got {invalid[0]!r}."
        )
    return rules


def _of_paths(qconfigs: Mapping[str, Any]) -> list[Rule]:
    """Rules under which an op takes the entry of the nearest module around it."""
    if not all(isinstance(path, str) for path in qconfigs):
        raise ConfigError('qconfig_dict must map module paths, as strings, to qconfigs: {"": qconfig}.')
    by_depth = sorted(qconfigs, key=lambda path: path.count(".") + bool(path))
    return [Rule(qconfigs[path] or None, path=path) for path in by_depth]


def _of_sections(sections: Mapping[str, Any]) -> list[Rule]:
    """The dict form of a QConfigMapping. Later sections outrank earlier ones."""
    if unknown := set(sections) - {"", *_SECTIONS}:
        raise ConfigError(
            f"A QConfigMapping has no section {unknown.pop()!r}; it has {', '.join(_SECTIONS)}."
        )
    types, regexes, paths, calls = (sections.get(section, []) for section in _SECTIONS)
    return [
        *([Rule(sections[""])] if sections.get("") else []),
        *(_of_object_type(*row) for row in types),
        # In a QConfigMapping the first regex wins, and it need only match the start of a path.
        *(Rule(qconfig, regex=f"(?:{regex}).*") for regex, qconfig in regexes[::-1]),
        *_of_paths(dict(paths)),
        *(_of_call(*row) for row in calls),
    ]


def _of_object_type(kind: Any, qconfig: Any) -> Rule:
    if not isinstance(kind, type):
        return OptionalRule(qconfig, op=kind)
    return (OptionalRule if kind.__module__.startswith("torch.") else Rule)(qconfig, module_type=kind)


def _of_call(path: str, kind: Any, index: int, qconfig: Any) -> Rule:
    if isinstance(kind, type):
        raise ConfigError(
            f"Modules cannot be told apart by the order of their calls. Select the {kind.__name__} "
            f"inside {path!r} by its own path, with set_module_name."
        )
    op = getattr(kind, "__name__", kind)
    name = f"{path}:{op}" if path else op
    return Rule(qconfig, name=f"{name}#{index}" if index else name)
