"""The ``jitquant`` command. Each module here adds one subcommand."""

import argparse
import sys
import warnings
from collections.abc import Sequence

from .. import __version__
from ..passes.errors import JitquantError
from . import quantize

_COMMANDS = (quantize,)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jitquant", description="Quantize TorchScript models to int8.")
    parser.add_argument("--version", action="version", version=f"jitquant {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        command.add_to(commands)
    options = parser.parse_args(argv)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(
            f"jitquant: warning: {message}", file=sys.stderr
        )
        try:
            return int(options.run(options))
        except (JitquantError, OSError) as error:
            print(f"jitquant: error: {error}", file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            print("jitquant: interrupted", file=sys.stderr)
            return 130
