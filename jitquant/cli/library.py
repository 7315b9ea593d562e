"""Print the path of the turbo target's kernel library, and build it if need be.

Load it into LibTorch, Triton or torch before a turbo result.

examples:
  jitquant library
  cp "$(jitquant library)" deploy/libjitquant_turbo.so
"""

import argparse

from ..passes.backend import turbo_library
from .outcome import Outcome


def configure(parser: argparse.ArgumentParser) -> None:
    """It has no options of its own."""


def run(options: argparse.Namespace) -> Outcome:
    path = str(turbo_library.path())
    turbo_library.LIBRARY.load()
    return Outcome(path, {"path": path, "version": turbo_library.VERSION})
