"""Finds and loads the kernel library of the turbo target."""

import contextlib
import functools
from pathlib import Path

import torch

from ..bridge import binaries, kernel_build
from ..bridge.toolchain import BuildError
from ..errors import ConfigError
from . import turbo_shapes
from .library import Library

NAMESPACE = "jitquant_turbo"
VERSION = 5
# The oldest version that has every op that the target emits, which is all that a result asks for.
RESULT_VERSION = 5


def path() -> Path:
    """Where the library is. If installing did not build it, the first call does."""
    build = functools.partial(kernel_build.build, torch_home=Path(torch.__file__).parent)
    try:
        return binaries.obtain(kernel_build.file_name(), build)
    except binaries.UnsafeCache as error:
        raise ConfigError(
            f"The turbo target's kernel library was neither loaded nor built, because {error}. {error.remedy}"
        ) from error
    except BuildError as error:
        raise ConfigError(
            f"The turbo target's kernel library cannot be built, because {error}. "
            "It needs GCC or Clang with C++17, as c++ or in $CXX. Other targets work without it."
        ) from error
    except OSError as error:
        raise ConfigError(
            f"The turbo target's kernel library cannot be built: {error}. "
            "JITQUANT_CACHE names the folder that it is built in."
        ) from error


def load_if_built() -> None:
    """Make turbo models loadable, if the library is built and safe. A fault shows on first real use."""
    with contextlib.suppress(ConfigError, RuntimeError, OSError):
        if binaries.path_of(kernel_build.file_name()).exists():
            LIBRARY.load()


def _register_ops() -> None:
    ops = getattr(torch.ops, NAMESPACE)
    # The user may have loaded a copy, and torch takes each op only once.
    if not hasattr(ops, "version"):
        torch.ops.load_library(path())
    if ops.version() < VERSION:
        raise RuntimeError(f"this process has loaded version {ops.version()}, and jitquant needs {VERSION}.")
    turbo_shapes.register(ops)


LIBRARY = Library(NAMESPACE, _register_ops, RESULT_VERSION, f"{NAMESPACE}::require_version")
