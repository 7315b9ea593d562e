"""Lays out the packages, and builds the C++ code if torch is there to build it against.

``tools/wheel`` names a torch's folder in JITQUANT_WHEEL_TORCH. The wheel then has the kernel library with
every instruction set, or the build fails. It leaves out the C++ rewrites, which suit one Python and torch.
"""

import functools
import importlib
import importlib.util
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
CAN_IMPORT_TORCH = importlib.util.find_spec("torch") is not None
WHEEL_TORCH = os.environ.get("JITQUANT_WHEEL_TORCH")
BUILDS_REWRITES = CAN_IMPORT_TORCH and not WHEEL_TORCH

# The builders are in passes/bridge, which can be imported without the rest.
sys.path.append(str(ROOT / "passes"))
toolchain = importlib.import_module("bridge.toolchain")


@functools.cache
def torch_home() -> Path | None:
    """Torch's folder. An isolated build hides it by environment variables, which ``-E`` ignores."""
    if WHEEL_TORCH:
        return Path(WHEEL_TORCH).absolute()
    code = "import importlib.util; print(importlib.util.find_spec('torch').origin)"
    command = [sys.executable, *([] if CAN_IMPORT_TORCH else ["-E"]), "-c", code]
    found = subprocess.run(command, capture_output=True, text=True, check=False)
    return None if found.returncode else Path(found.stdout.strip()).parent


def attempt(title: str, build: Callable[[], None]) -> None:
    try:
        build()
    except toolchain.BuildError as error:
        print(f"jitquant: {title} could not be built, because {error}", file=sys.stderr)


class BuildWithBinaries(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        bridge = Path(self.build_lib, "jitquant", "passes", "bridge").resolve()
        # The sources ship too: they name each binary, and a first use builds what is missing.
        self.copy_tree(str(ROOT / "csrc"), str(bridge / "csrc"))
        if torch_home():
            kernels = importlib.import_module("bridge.kernel_build")
            build = functools.partial(kernels.build, bridge / kernels.file_name(), torch_home())
            if WHEEL_TORCH:
                build(all_isas=True)
            else:
                attempt("the kernel library", build)
        if BUILDS_REWRITES:
            rewrites = importlib.import_module("bridge.build")
            attempt("the C++ rewrites", lambda: rewrites.build(bridge / rewrites.file_name()))


class MaybeBinary(Distribution):
    def has_ext_modules(self) -> bool:
        return torch_home() is not None


class TaggedWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        """The kernel library uses nothing of Python's, so only the rewrites tie a wheel to one version."""
        python, abi, platform = super().get_tag()
        return (python, abi, platform) if BUILDS_REWRITES else ("py3", "none", platform)


setup(
    packages=[
        "jitquant",
        "jitquant.passes",
        *(f"jitquant.{name}" for name in find_packages("jitquant", exclude=["passes", "passes.*"])),
        *(f"jitquant.passes.{name}" for name in find_packages("passes")),
    ],
    package_dir={"jitquant.passes": "passes"},
    package_data={"jitquant": ["py.typed", "**/*.html"]},
    cmdclass={"build_py": BuildWithBinaries, "bdist_wheel": TaggedWheel},
    distclass=MaybeBinary,
)
