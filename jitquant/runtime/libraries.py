"""Loads the libraries whose ops an archive calls, which torch needs before it can read the file."""

import importlib
import importlib.util
import re
import sys
from pathlib import Path
from typing import Any

import torch

from ..passes.errors import ConfigError, ModelError, last_line
from ..passes.targets import registry

# Importing runs code, so an archive may ask only for these. Each is named as its ops' namespace is.
_TRUSTED_PACKAGES = ("torchvision",)
_UNKNOWN_OP = re.compile(r"\s*Unknown builtin op: (\w+)::(\w+)")
_UNKNOWN_CLASS = re.compile(
    r"\s*(?:Unknown type name '|Tried to deserialize class )__torch__\.torch\.classes\.(\w+)\.(\w+)"
)
_SUFFIXES = (".so", ".dylib", ".dll", ".py")
_TORCH_NAMESPACES = ("aten", "prim", "prims", "quantized", "onednn", "mkldnn", "prepacked")


def load_required(plans: list[dict[str, Any]], name: str) -> list[tuple[str, str]]:
    """Load the kernel libraries that the plans need. Return each (target, library) that is not registered.

    Those are not an error yet, as the caller may have registered the ops in another way.
    """
    unknown = []
    for plan in plans:
        for required, version in plan.get("libraries", {}).items():
            library = registry.library_of(plan["target"])
            if library is None or library.name != required:
                unknown.append((plan["target"], required))
            elif library.version < version:
                raise ModelError(
                    f"{name} needs version {version} of the kernel library {required}, and this is "
                    f"version {library.version}. Upgrade it, or quantize the float model again."
                )
            else:
                library.load()
    return unknown


def import_for(error: Exception, name: str) -> bool:
    """Import the package that defines the op which ``error`` reports missing. False for any other error.

    It raises if the package is not trusted, or does not provide the op.
    """
    found = _UNKNOWN_OP.match(str(error)) or _UNKNOWN_CLASS.match(str(error))
    if found is None:
        return False
    import_op(found[1], found[2], name)
    return True


def import_op(namespace: str, op: str, name: str, saver: str = "another version or build") -> None:
    """Import the package that defines a missing op of the file ``name``, or raise."""
    missing = f"{name} needs {namespace}::{op}, which torch does not know."
    if namespace in _TORCH_NAMESPACES:
        raise ModelError(f"{missing} It was saved by {saver}, and this is torch {torch.__version__}.")
    if namespace not in _TRUSTED_PACKAGES:
        raise ModelError(
            f"{missing} Load the library that defines it, with --op-library PATH or --op-library MODULE. In "
            "Python, first import that module or call torch.ops.load_library(path)."
        )
    install = f"Install the {namespace} that was built for torch {torch.__version__}"
    if sys.modules.get(namespace):
        raise ModelError(f"{missing} {install}, as the present one lacks the op.")
    try:
        importlib.import_module(namespace)
    except Exception as failure:
        # A package built for another torch can raise any type of exception.
        raise ModelError(
            f"{missing} {install}, as it cannot be imported ({last_line(failure)})."
        ) from failure


def load_op_library(source: str) -> None:
    """Register the ops of a shared library, a Python file or a module that the user has named."""
    path = Path(source).expanduser()
    is_path = not all(map(str.isidentifier, source.split("."))) or path.suffix in _SUFFIXES
    if is_path and not path.is_file():
        raise ConfigError(f"There is no op library at {source}. Give a file's path, or a module's name.")
    try:
        if not is_path:
            importlib.import_module(source)
        elif path.suffix == ".py":
            _import_file(path.resolve())
        else:
            torch.ops.load_library(str(path.resolve()))
    except Exception as error:
        cause = error.__cause__ if isinstance(error.__cause__, OSError) else error
        raise ConfigError(f"The op library {source} cannot be loaded: {last_line(cause)}") from error


def _import_file(path: Path) -> None:
    # The ops live only as long as the module. Naming it by its path shadows no other module.
    spec = importlib.util.spec_from_file_location(str(path), path)
    if spec and spec.loader and spec.name not in sys.modules:
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
