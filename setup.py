"""Lays out the packages, and builds the C++ extension if torch is there to build it against."""

import importlib.util
import runpy
import sys
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
HAS_TORCH = importlib.util.find_spec("torch") is not None


class BuildWithExtension(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        bridge = Path(self.build_lib, "jitquant", "passes", "bridge")
        # The sources ship too, for a first use with another torch than this one.
        self.copy_tree(str(ROOT / "csrc"), str(bridge / "csrc"))
        if HAS_TORCH:
            extension = runpy.run_path(str(ROOT / "passes" / "bridge" / "build.py"))
            try:
                extension["build"](bridge.resolve() / extension["file_name"]())
            except extension["BuildError"] as error:
                print(f"jitquant: the C++ rewrites were not built, because {error}", file=sys.stderr)


class MaybeBinary(Distribution):
    def has_ext_modules(self) -> bool:
        return HAS_TORCH


setup(
    packages=[
        "jitquant",
        "jitquant.passes",
        *(f"jitquant.{name}" for name in find_packages("jitquant", exclude=["passes", "passes.*"])),
        *(f"jitquant.passes.{name}" for name in find_packages("passes")),
    ],
    package_dir={"jitquant.passes": "passes"},
    package_data={"jitquant": ["py.typed", "**/*.html"]},
    cmdclass={"build_py": BuildWithExtension},
    distclass=MaybeBinary,
)
