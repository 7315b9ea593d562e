"""Imports the libraries that only some features need."""

import importlib
from typing import Any

from ..passes.errors import ConfigError


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = {"PIL": "pillow"}.get(top := module.partition(".")[0], top)
        raise ConfigError(
            f"This needs {package}, which cannot be imported ({error}). Run `pip install {package}`, "
            f"or install jitquant with its [{extra}] extra."
        ) from error
