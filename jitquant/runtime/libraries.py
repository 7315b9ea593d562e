"""Loads the libraries whose ops an archive calls, which torch needs before it can read the file."""

import importlib
import importlib.util
import re
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from ..passes.errors import ConfigError, ModelError, last_line
from ..passes.program import manifest
from ..passes.targets import registry
from .archive_formats import File, pickled_attributes

# Importing runs code, so an archive may ask only for these. Each is named as its ops' namespace is.
_TRUSTED_PACKAGES = ("torchvision",)
_UNKNOWN_OP = re.compile(r"\s*Unknown builtin op: (\w+)::(\w+)")
_UNKNOWN_CLASS = re.compile(
    r"\s*(?:Unknown type name '|Tried to deserialize class )__torch__\.torch\.classes\.(\w+)\.(\w+)"
)
_SUFFIXES = (".so", ".dylib", ".dll", ".py")
_TORCH_NAMESPACES = ("aten", "prim", "quantized", "onednn", "mkldnn", "prepacked")


class Need(NamedTuple):
    target: str
    library: str
    version: int


def load_for(file: File, name: str) -> list[Need]:
    """Load what an archive needs, and give the needs that no registered target meets.

    Those are no error yet, as the caller may have given torch the ops in another way.
    """
    unknown = []
    for need in _needs(file):
        library = registry.library_of(need.target)
        if library is None or library.name != need.library:
            unknown.append(need)
        elif library.version < need.version:
            raise ModelError(
                f"{name} needs version {need.version} of the kernel library {need.library}, and this is "
                f"version {library.version}. Upgrade it, or quantize the float model again."
            )
        else:
            library.load()
    return unknown


def remedy(need: Need) -> str:
    """The rest of a sentence that starts with the name of a file that could not be loaded."""
    return (
        f"cannot be loaded without the kernel library {need.library!r}. Register the target "
        f"{need.target!r} with jitquant.extend.register_target first."
    )


def import_for(error: Exception, name: str) -> bool:
    """Import the package that has the op which torch's loader missed. False if ``error`` is about no op.

    It raises if that package is not one to import unasked, or did not help.
    """
    found = _UNKNOWN_OP.match(str(error)) or _UNKNOWN_CLASS.match(str(error))
    if found is None:
        return False
    namespace, lack = found[1], f"{name} needs {found[1]}::{found[2]}, which torch does not know."
    if namespace in _TORCH_NAMESPACES:
        raise ModelError(
            f"{lack} It was saved by another version or build than this torch {torch.__version__}."
        )
    if namespace not in _TRUSTED_PACKAGES:
        raise ModelError(
            f"{lack} Load the library that defines it, with --op-library PATH or --op-library MODULE. In "
            "Python, first import that module or call torch.ops.load_library(path)."
        )
    install = f"Install the {namespace} that was built for torch {torch.__version__}"
    if sys.modules.get(namespace):
        raise ModelError(f"{lack} {install}, as the present one lacks the op.")
    try:
        importlib.import_module(namespace)
    except Exception as failure:
        # One that was built for another torch fails with many types.
        raise ModelError(f"{lack} {install}, as it cannot be imported ({last_line(failure)}).") from failure
    return True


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
    # Its ops last only as long as the module does. The path is a name that hides no other module.
    spec = importlib.util.spec_from_file_location(str(path), path)
    if spec and spec.loader and spec.name not in sys.modules:
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _needs(file: File) -> list[Need]:
    plans = [content.get("plan", {}) for content in manifest.in_pickle(pickled_attributes(file))]
    return [Need(plan["target"], *item) for plan in plans for item in plan.get("libraries", {}).items()]
