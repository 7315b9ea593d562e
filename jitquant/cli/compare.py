"""Measure a quantized model's error, size and latency against the float model's.

examples:
  jitquant compare model.pt model.int8.pt --inputs held_out.npy --report report.html
  jitquant compare model.pt model.int8.pt --inputs held_out.npy --min-sqnr 25 --no-layers
  jitquant compare distilbert/distilgpt2 model.pt --hf --inputs held_out.txt
"""

import argparse
import json
from pathlib import Path

from ..data.overwriting import check_outputs
from ..passes.errors import CalibrationError, ConfigError
from ..reports import Comparison, compare, text
from ..runtime import archives, models
from . import model_options, sample_options
from .option_types import number
from .outcome import Exit, Outcome


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "float_model", type=Path, help="the archive or .pt2, or with --hf the model, that was quantized"
    )
    parser.add_argument("quantized", type=Path, help="the result")
    parser.add_argument("--report", type=Path, metavar="REPORT.html", help="also write a page with charts")
    parser.add_argument("--no-layers", action="store_true", help="measure only the outputs, which is faster")
    parser.add_argument(
        "--min-sqnr", type=number, metavar="DB", help="exit with 1 if a float output is worse"
    )
    parser.add_argument(
        "--min-agreement", type=share, metavar="SHARE",
        help="exit with 1 if an output's top choice is the same less often, as in 0.98",
    )  # fmt: skip
    model_options.configure(parser)
    sample_options.configure(parser, "--inputs")


def share(argument: str) -> float:
    if not 0 <= (value := float(argument)) <= 1:
        raise argparse.ArgumentTypeError(f"{argument} is not between 0 and 1")
    return value


def run(options: argparse.Namespace) -> Outcome:
    check_outputs([options.report], [*model_options.paths(options, options.float_model), options.quantized])
    if not options.samples:
        raise CalibrationError("Give --inputs PATH: typical inputs to compare the models on.")
    served = models.compiled(options.quantized)
    subject = model_options.load(options, options.float_model)
    if options.hf:
        _check_origin(options, subject.files, archives.extra_files(options.quantized))
    original, result, inputs = subject.model, subject.core_of(served), subject.samples or {}
    comparison = compare(original, result, inputs, layers=not options.no_layers, progress=True)
    misses = _misses(comparison, options.min_sqnr, options.min_agreement)
    if options.report:
        title = f"{options.quantized.name} against {options.float_model.name}"
        comparison.save_report(options.report, title=title, min_sqnr=options.min_sqnr)
    code = Exit.MISSED_THRESHOLD if misses else Exit.DONE
    return Outcome(str(comparison), comparison.to_json(), code, "; ".join(misses))


def _check_origin(options: argparse.Namespace, own: dict[str, bytes], stored: dict[str, bytes]) -> None:
    wanted, found = (json.loads(files.get("config.json", "{}")).get("model_type") for files in (own, stored))
    if found not in (None, wanted):
        raise ConfigError(
            f"{options.quantized} was made from a {found} model, and {options.float_model} is a {wanted} one."
        )


def _misses(comparison: Comparison, min_sqnr: float | None, min_agreement: float | None) -> list[str]:
    misses = []
    if min_sqnr is not None:
        if comparison.sqnr is None:
            raise ConfigError("The model has no float output for --min-sqnr to judge. Use --min-agreement.")
        if comparison.sqnr < min_sqnr:
            misses.append(f"the SQNR is {text.decibels(comparison.sqnr)}, below {min_sqnr:g} dB")
    if min_agreement is not None:
        shares = [output.agreement for output in comparison.outputs if output.agreement is not None]
        if not shares:
            raise ConfigError("The model has no scores or integers for --min-agreement. Use --min-sqnr.")
        if min(shares) < min_agreement:
            misses.append(
                f"the agreement is {text.percent(min(shares))}, below {text.percent(min_agreement)}"
            )
    return misses
