"""Finds the C++ sources and runs the compiler. ``setup.py`` uses it too, where torch cannot be imported."""

import hashlib
import os
import shlex
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent


class BuildError(RuntimeError):
    pass


def sources(name: str) -> Path:
    """A folder of ``csrc``, which an installed package carries inside and a checkout has at the top."""
    for home in (PACKAGE, PACKAGE.parent.parent):
        if (home / "csrc" / name).is_dir():
            return home / "csrc" / name
    raise BuildError(f"this copy of jitquant has no folder csrc/{name}")


def digest(settings: str, files: Iterable[Path]) -> str:
    """A short name for a build from these files with these settings."""
    summary = hashlib.sha256(settings.encode())
    for path in sorted(files):
        summary.update(path.read_bytes())
    return summary.hexdigest()[:16]


def compiler() -> list[str]:
    """The command in ``CXX``, or else the system's."""
    name, *arguments = shlex.split(os.environ.get("CXX", ""), posix=os.name == "posix") or ["c++"]
    program = shutil.which(name)
    if program is None:
        raise BuildError(f"there is no C++ compiler named {name}")
    return [str(Path(program).absolute()), *arguments]


def run(command: Iterable[str | Path], folder: Path | None = None) -> None:
    done = subprocess.run(
        list(command), cwd=folder, capture_output=True, text=True, errors="replace", check=False
    )
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        raise BuildError(f"the compiler failed: {next(iter(errors), done.stderr[-200:])}")


def install(binary: Path, destination: Path) -> None:
    """Move a new binary into place, where only its owner may write to it, whatever the umask."""
    binary.chmod(0o755)
    binary.replace(destination)
