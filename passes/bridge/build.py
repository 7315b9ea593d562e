"""Loads the C++ extension: the one built at install time, or else one built now and cached.

Torch has no stable C++ ABI, so a build's name holds a digest of torch's version and of the sources.
This file imports nothing from outside its folder, as ``setup.py`` runs it too.
"""

import functools
import importlib.machinery
import importlib.util
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import ModuleType

import torch

from . import binaries, toolchain

MODULE = "jitquant_rewrites"


def file_name() -> str:
    files = toolchain.sources("rewrites").glob("*.[ch]*")
    digest = toolchain.digest(f"{torch.__version__} {torch.version.git_version}", files)
    return f"{MODULE}_{digest}{importlib.machinery.EXTENSION_SUFFIXES[0]}"


def build(destination: Path) -> None:
    """Compile to ``destination``, which appears whole or not at all."""
    compiler, sources = toolchain.compiler(), toolchain.sources("rewrites")
    print(f"jitquant: building the C++ rewrites for torch {torch.__version__}, once", file=sys.stderr)
    root = Path(torch.__file__).parent
    includes = [root / "include", root / "include/torch/csrc/api/include", sysconfig.get_path("include")]
    # One translation unit, as parsing torch's headers is most of the work.
    *earlier, last = sorted(path.name for path in sources.glob("*.cpp"))
    unit = [*(word for name in earlier for word in ("-include", name)), last]
    with tempfile.TemporaryDirectory(dir=destination.parent.absolute()) as scratch:
        compiled, output = Path(scratch, "all.o"), Path(scratch, destination.name)
        compile_command = [
            *compiler, "-std=c++20", "-O1", "-fPIC", "-fvisibility=hidden", "-w",
            f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
            *(f"-I{path}" for path in includes), "-c", *unit, "-o", str(compiled),
        ]  # fmt: skip
        link_command = [
            *compiler, "-shared", str(compiled), "-o", str(output),
            f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python",
            *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []),
        ]  # fmt: skip
        # Two steps and relative names let ccache serve the first.
        toolchain.run(compile_command, sources)
        toolchain.run(link_command)
        toolchain.install(output, destination)


@functools.cache
def load() -> ModuleType | None:
    """The extension, or None after one warning if it cannot be built or loaded."""
    try:
        return _import(binaries.obtain(file_name(), build))
    except (toolchain.BuildError, binaries.UnsafeCache, OSError, ImportError) as error:
        # setup.py loads this folder alone, outside the package.
        from ..notices import notify

        remedy = getattr(error, "remedy", "Install a C++20 compiler to get them.")
        notify(
            f"The C++ rewrites were skipped, because {error}. The result is correct, but may keep "
            f"needless requantizations, ReLUs and copies. {remedy}"
        )
        return None


def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(MODULE, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
