"""The options that decide a plan, which ``quantize`` and a dry run share."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from ..config import load_recipe
from ..options import Options
from ..passes import pipelines
from ..passes.targets import registry
from .option_types import names, number

_READERS: dict[str, Any] = {"RECIPE.json": Path, "A,B": names, "DB": number, "BITS": int}


def configure(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each of the ``Options`` that has one."""
    # A flag that is not given is not passed on, so the defaults are those of the class.
    group = parser.add_argument_group("planning", argument_default=argparse.SUPPRESS)
    for option in dataclasses.fields(Options):
        flag, _, placeholder = option.metadata["flag"].partition(" ")
        meaning = option.metadata["meaning"]
        meaning = meaning[0].lower() + meaning[1:-1]
        if option.name == "skip_passes":
            meaning += f": {', '.join(pipelines.OPTIONAL)}"
        if placeholder:
            choices = registry.names() if option.name == "target" else option.metadata["choices"] or None
            value: dict[str, Any] = {"choices": choices} if choices else {"metavar": placeholder}
            group.add_argument(
                flag, dest=option.name, type=_READERS.get(placeholder, str), help=meaning, **value
            )
        elif flag:
            action = "store_false" if option.default else "store_true"
            group.add_argument(
                flag, dest=option.name, action=action, help=f"do not {meaning}" if option.default else meaning
            )


def given(options: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments for ``quantize``."""
    chosen = {name: value for name, value in vars(options).items() if name in Options.__dataclass_fields__}
    if "config" in chosen:
        chosen["config"] = load_recipe(chosen["config"])
    return chosen
