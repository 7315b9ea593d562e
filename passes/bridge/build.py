"""Loads the C++ extension: the one built at install time, or else one built now and cached.

Torch has no stable C++ ABI, so a build's name holds a digest of torch's version and of the sources.
This file imports nothing from the package, as ``setup.py`` runs it too.
"""

import functools
import hashlib
import importlib.machinery
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import ModuleType

import filelock
import torch

MODULE = "jitquant_rewrites"

_HERE = Path(__file__).resolve().parent


class BuildError(Exception):
    pass


def sources() -> Path:
    """An installed package carries ``csrc`` inside; a checkout has it at the top."""
    places = (home / "csrc" / "rewrites" for home in (_HERE, _HERE.parent.parent))
    return next(path for path in places if path.is_dir())


def file_name() -> str:
    digest = hashlib.sha256(f"{torch.__version__} {torch.version.git_version}".encode())
    for path in sorted(sources().glob("*.[ch]*")):
        digest.update(path.read_bytes())
    return f"{MODULE}_{digest.hexdigest()[:16]}{importlib.machinery.EXTENSION_SUFFIXES[0]}"


def build(destination: Path) -> None:
    """Compile to ``destination``, which appears whole or not at all."""
    compiler = shlex.split(os.environ.get("CXX") or "c++", posix=os.name == "posix")
    if shutil.which(compiler[0]) is None:
        raise BuildError(f"there is no C++ compiler named {compiler[0]}")
    print(f"jitquant: building the C++ rewrites for torch {torch.__version__}, once", file=sys.stderr)
    root = Path(torch.__file__).parent
    includes = [root / "include", root / "include/torch/csrc/api/include", sysconfig.get_path("include")]
    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
        # One translation unit, as parsing torch's headers is most of the work.
        unit, output = Path(scratch, "all.cpp"), Path(scratch, destination.name)
        unit.write_text("".join(f'#include "{path.name}"\n' for path in sorted(sources().glob("*.cpp"))))
        command = [
            *compiler, "-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-w",
            f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
            f"-I{sources()}", *(f"-I{path}" for path in includes), str(unit), "-o", str(output),
            f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python",
            *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []),
        ]  # fmt: skip
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line]
            raise BuildError(f"the compiler failed: {next(iter(errors), done.stderr[-200:])}")
        output.replace(destination)


@functools.cache
def load() -> ModuleType | None:
    """The extension, or None after one warning if it cannot be had."""
    try:
        installed = _HERE / file_name()
        return _import(installed if installed.exists() else _cached())
    except (BuildError, OSError, ImportError) as error:
        # setup.py loads this file alone, outside the package.
        from ..notices import notify

        notify(
            f"The C++ rewrites were skipped, because {error}. The result is correct, but may keep "
            "needless requantizations, ReLUs and copies. Install a C++20 compiler to get them."
        )
        return None


def _cached() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser(), "jitquant")
    path = Path(os.environ.get("JITQUANT_CACHE") or default, file_name())
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{path}.lock"):
            if not path.exists():
                build(path)
    return path


def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(MODULE, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
