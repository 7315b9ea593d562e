"""The ``jitquant`` command. Each subcommand is a module with ``configure`` and ``run``."""

import argparse
import contextlib
import gc
import json
import logging
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .. import __version__
from ..passes.bridge import process
from ..passes.errors import BudgetError, JitquantError, PassError, VerificationError
from ..passes.log import logger
from ..reports.text import as_json
from ..runtime import libraries
from . import bench, compare, export, inspect, library, opt, quantize, run
from .option_types import positive
from .outcome import EXIT_CODES, Exit, Outcome, print_out

_COMMANDS = (quantize, run, inspect, compare, bench, export, opt, library)


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    # With no argv the process is ours. Whatever times a model keeps a server's allocator.
    if argv is None and options.run is quantize.run and not vars(options).get("tune") and not options.report:
        process.reuse_heap()
    with _reporting_warnings() as notices, _stopping_cleanly():
        outcome = _outcome(options)
    # What model_options froze must be freed at exit, or some extensions report leaks.
    gc.unfreeze()
    report = outcome.text
    if options.json:
        content = as_json({"exit_code": outcome.code, **outcome.content, "warnings": notices})
        report = json.dumps(content, indent=2, allow_nan=False)
    try:
        if report:
            print_out(report)
    except OSError as error:
        outcome = Outcome.failure(Exit.BAD_INPUT, f"Cannot write to stdout: {error.strerror}.")
    if outcome.complaint:
        print(f"jitquant: {outcome.complaint}", file=sys.stderr)
    return int(outcome.code)


def _parser() -> argparse.ArgumentParser:
    style: dict[str, Any] = {
        "epilog": EXIT_CODES,
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,
    }
    parser = argparse.ArgumentParser("jitquant", description="Quantize TorchScript models to int8.", **style)
    parser.add_argument("--version", action="version", version=f"jitquant {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        name, description = command.__name__.rpartition(".")[2], command.__doc__ or ""
        own = commands.add_parser(name, help=description.partition("\n")[0], description=description, **style)
        command.configure(own)
        own.add_argument("--threads", type=positive(int), metavar="N", help="how many threads torch may use")
        own.add_argument(
            "--op-library", dest="op_libraries", action="append", default=[], metavar="PATH|MODULE",
            help="first load the custom ops of a shared library, a .py file or a module; may be repeated",
        )  # fmt: skip
        own.add_argument("--json", action="store_true", help="print one JSON object instead of text")
        own.add_argument(
            "-v", "--verbose", action="count", default=0,
            help="log each stage and trial with its time; give it twice for each pass too",
        )  # fmt: skip
        own.set_defaults(run=command.run)
    return parser


def _outcome(options: argparse.Namespace) -> Outcome:
    if options.verbose:
        logging.basicConfig(format="jitquant: %(message)s")
        logger.setLevel(logging.INFO if options.verbose == 1 else logging.DEBUG)
    if options.threads:
        torch.set_num_threads(min(options.threads, os.cpu_count() or 1))
    try:
        for source in options.op_libraries:
            libraries.load_op_library(source)
        outcome: Outcome = options.run(options)
    except BudgetError as error:
        return Outcome.failure(Exit.MISSED_THRESHOLD, str(error))
    except (PassError, VerificationError) as error:
        return Outcome.failure(Exit.WRONG_RESULT, str(error))
    except (JitquantError, OSError) as error:
        return Outcome.failure(Exit.BAD_INPUT, str(error))
    except KeyboardInterrupt:
        return Outcome.failure(Exit.INTERRUPTED, "Interrupted.")
    except Exception as error:
        # Python's own exit code would read as a missed threshold.
        traceback.print_exc()
        return Outcome.failure(Exit.WRONG_RESULT, f"A fault in jitquant; please report it: {error!r}")
    return outcome


@contextlib.contextmanager
def _reporting_warnings() -> Iterator[list[str]]:
    notices: list[str] = []

    def show(message: object, *_: object, **__: object) -> None:
        # A scripted model, such as a detector, repeats its own warnings in each copy that is run.
        if str(message) not in notices:
            notices.append(str(message))
            print(f"jitquant: warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield notices


@contextlib.contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """Treat SIGTERM as Ctrl-C, so that no scratch file is left behind."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
