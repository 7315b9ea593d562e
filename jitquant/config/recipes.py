"""Recipe files: rules as versioned JSON.

    {"format": 1, "rules": [{"use": "dynamic", "op": "linear"}, {"use": null, "path": "head"}]}

A rule's keys are the arguments of ``Rule``.
"""

import functools
import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from .. import observers
from ..passes.errors import ConfigError
from ..qconfig import QConfig
from ..runtime.files import write
from .rules import SELECTORS, Rule, is_qconfig, nearest

FORMAT = 1

_TORCH_NAMES = {"dtype": torch.dtype, "qscheme": torch.qscheme}


def save_recipe(rules: Iterable[Rule], path: str | os.PathLike[str]) -> None:
    """Write rules to a file that ``config=`` accepts. The file is replaced whole, or not at all."""
    rows = ",".join(f"\n    {json.dumps(_to_row(rule), ensure_ascii=False)}" for rule in rules)
    try:
        write(Path(path), f'{{\n  "format": {FORMAT},\n  "rules": [{rows}\n  ]\n}}\n'.encode())
    except OSError as error:
        raise ConfigError(f"The recipe cannot be written to {path}: {error.strerror}.") from error


def load_recipe(path: str | os.PathLike[str]) -> list[Rule]:
    """The rules in a recipe file."""
    try:
        # Given bytes, json detects UTF-8 and UTF-16, with or without a byte order mark.
        content = json.loads(Path(path).read_bytes(), object_pairs_hook=_reject_duplicate_keys)
    except OSError as error:
        raise ConfigError(f"The recipe file {path} cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"The recipe file {path} is not valid JSON: {error}.") from error
    version = content.get("format") if isinstance(content, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise ConfigError(
            f"The recipe file {path} has format {version}, and this jitquant reads up to {FORMAT}. "
            "Upgrade jitquant."
        )
    if version is not None and type(version) is not int:
        raise ConfigError(f"The format of {path} must be a whole number such as {FORMAT}, not {version!r}.")
    if version != FORMAT or set(content) != {"format", "rules"} or not isinstance(content["rules"], list):
        raise ConfigError(
            f'The recipe file {path} must have the form {{"format": {FORMAT}, "rules": [...]}}.'
        )
    rules = []
    for number, row in enumerate(content["rules"], 1):
        try:
            rules.append(_from_row(row))
        except ConfigError as error:
            raise ConfigError(f"{path}, rule {number}: {error}") from error
    return rules


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(f"one object has the key {repeated[0]!r} twice")
    return dict(pairs)


def _to_row(rule: Rule) -> dict[str, Any]:
    if not isinstance(rule, Rule):
        raise ConfigError(f"A recipe is a list of jitquant.Rule; got {rule!r}.")
    use = rule.use
    if is_qconfig(use):
        use = {role: _describe_observer(getattr(use, role)) for role in QConfig._fields}
    return {"use": use, **rule.selectors, **({} if rule.bits == 8 else {"bits": rule.bits})}


def _from_row(row: Any) -> Rule:
    if not isinstance(row, dict) or "use" not in row:
        raise ConfigError('A rule is an object with the key "use", as in {"use": null, "path": "head"}.')
    keys = ("use", "bits", *SELECTORS)
    if unknown := [key for key in row if key not in keys]:
        raise ConfigError(f"There is no key {unknown[0]!r}. The nearest are: {nearest(unknown[0], keys)}.")
    if nulls := [key for key in SELECTORS if key in row and row[key] is None]:
        raise ConfigError(f"{nulls[0]!r} is null. Leave the key out if the rule is meant for every op.")
    if isinstance(use := row["use"], dict):
        if set(use) != set(QConfig._fields):
            raise ConfigError('A qconfig has the keys "activation" and "weight".')
        use = QConfig(*(_observer_factory(use[role]) for role in QConfig._fields))
    return Rule(**{**row, "use": use})


def _describe_observer(factory: Any) -> dict[str, Any]:
    is_partial = isinstance(factory, functools.partial) and not factory.args
    cls, arguments = (factory.func, factory.keywords) if is_partial else (factory, {})
    name = getattr(cls, "__name__", "")
    if name not in observers.__all__ or cls is not getattr(observers, name):
        raise ConfigError(f"A recipe file can hold only jitquant's own observers, not {factory!r}.")
    plain = {k: str(v).removeprefix("torch.") if k in _TORCH_NAMES else v for k, v in arguments.items()}
    return {"observer": name, **plain}


def _observer_factory(description: Any) -> Any:
    arguments = dict(description) if isinstance(description, dict) else {}
    if (name := arguments.pop("observer", None)) not in observers.__all__:
        raise ConfigError(
            f'An observer is an object such as {{"observer": "MinMaxObserver"}}, not {description!r}. '
            f"The observers are: {', '.join(observers.__all__)}."
        )
    for key, value in arguments.items():
        is_optional = value is None and key in ("quant_min", "quant_max")
        if not (key in (*_TORCH_NAMES, "custom_op_name") or is_optional or isinstance(value, int | float)):
            raise ConfigError(f"{name}'s {key} must be a number, true or false, not {value!r}.")
        if isinstance(value, float) and not math.isfinite(value):
            raise ConfigError(f"{name}'s {key} must be a finite number, not {value}.")
    for key, type_ in _TORCH_NAMES.items():
        if key in arguments:
            arguments[key] = getattr(torch, str(arguments[key]).removeprefix("torch."), None)
            if not isinstance(arguments[key], type_):
                raise ConfigError(f"Torch has no {key} {description[key]!r}.")
    factory = getattr(observers, name).with_args(**arguments)
    try:
        factory()
    except TypeError as error:
        raise ConfigError(f"{name} cannot take these arguments: {error}.") from error
    return factory
