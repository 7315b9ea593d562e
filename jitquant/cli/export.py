"""Write an archive for torch.export (.pt2), for phones (.pte, .ptl), as ONNX (.onnx) or for Triton.

The file is run and checked before it is kept. That takes inputs, unless the archive came from
jitquant quantize with --calibration, which notes their shapes.

examples:
  jitquant export model.turbo.pt -o model.pt2
  jitquant export model.xnnpack.pt -o model.pte
  jitquant export model.qnnpack.pt -o model.ptl --operators ops.yaml
  jitquant export model.reference.pt -o model.onnx --inputs samples.npy
  jitquant export model.int8.pt -o models/classifier --triton

A .pte, for ExecuTorch, holds a float model or one for --target xnnpack. A .ptl, for PyTorch Mobile,
holds a float model or one for --target qnnpack or portable. ONNX needs a reference graph, from
--target reference. A .pt2 holds a float model, a reference graph, or one for --target turbo.
jitquant quantize makes any of those files in one step, given such an output.
"""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..data.overwriting import check_outputs
from ..export import mobile, triton
from ..export.formats import FORMATS, TRITON, Format, format_of
from ..passes.errors import ConfigError
from ..reports import text
from ..runtime import archives, engines
from ..runtime.files import check_replaceable, write
from . import sample_options
from .option_types import names, positive
from .outcome import Outcome

_SUFFIXES = " or ".join(FORMATS)
_FORMAT_OF_OPTION = {
    **dict.fromkeys(["format", "methods", "bundle_inputs", "operators"], ".ptl"),
    "named_outputs": ".onnx",
}
_OF_TRITON = ("max_batch_size", "max_new_tokens")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a TorchScript archive")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        help=f"a name ending in {_SUFFIXES}, or a folder for --triton",
    )
    group = parser.add_argument_group("PyTorch Mobile")
    group.add_argument("--format", choices=mobile.FORMATS, help="default: zip; a flatbuffer loads faster")
    group.add_argument("--methods", type=names, metavar="A,B", help="the methods to export (default: all)")
    group.add_argument("--bundle-inputs", action="store_true", help="store up to 4 samples in the file")
    group.add_argument(
        "--operators", type=Path, metavar="OPS.yaml", help="list the ops for a selective build"
    )
    group = parser.add_argument_group("ONNX")
    group.add_argument("--named-outputs", action="store_true", help="name outputs after their keys or fields")
    group = parser.add_argument_group("Triton")
    group.add_argument("--triton", action="store_true", help="write a model's folder for a Triton repository")
    group.add_argument(
        "--max-batch-size", type=int, metavar="N",
        help=f"the most rows that dynamic batching joins, or 0 for none (default: {triton.MAX_BATCH_SIZE})",
    )  # fmt: skip
    group.add_argument(
        "--max-new-tokens", type=positive(int), metavar="N", help="the most that a generator adds"
    )
    sample_options.configure(parser, "--inputs", may_be_random=True)


def run(options: argparse.Namespace) -> Outcome:
    format_, own = _checked_format(options), _own_options(options)
    model = archives.load(options.model)
    if format_ is FORMATS[".ptl"]:
        mobile.check_target(engines.target_of(model))
    inputs = sample_options.read_or_invent(options, model, [options.model])
    if options.methods and not options.samples:
        inputs = {method: items for method, items in inputs.items() if method in options.methods}
    operators = own.pop("operators", None)
    report = format_.export(
        model, options.output, inputs, extra_files=archives.extra_files(options.model), **own
    )
    if operators:
        write(operators, "".join(f"- {name}\n" for name in report.operators).encode())
    line = f"{options.output}: {text.size(report.size_bytes)}, checked in {format_.runtime}"
    line += "" if report.sqnr is None else f" ({text.decibels(report.sqnr)})"
    return Outcome(
        "\n".join([line, *format_.describe(report)]), {"output": str(options.output), **asdict(report)}
    )


def _checked_format(options: argparse.Namespace) -> Format:
    sources = [options.model, *sample_options.paths(options)]
    if options.triton:
        check_replaceable(options.output, triton.FILES, list(filter(None, sources)))
        return TRITON
    check_outputs([options.output, options.operators], sources)
    if (format_ := format_of(options.output)) is None:
        raise ConfigError(
            f"The output's name must end in {_SUFFIXES}, and {options.output} does not. For a folder, "
            "add --triton."
        )
    return format_


def _own_options(options: argparse.Namespace) -> dict[str, Any]:
    """The options that were given and that only one format takes. It must be the output's."""
    given = {name: vars(options)[name] for name in _FORMAT_OF_OPTION if vars(options)[name]}
    for name in given:
        if (suffix := _FORMAT_OF_OPTION[name]) != options.output.suffix.lower() or options.triton:
            raise ConfigError(
                f"--{name.replace('_', '-')} applies only to a file whose name ends in {suffix}."
            )
    for name in _OF_TRITON:
        if vars(options)[name] is not None:
            if not options.triton:
                raise ConfigError(f"--{name.replace('_', '-')} applies only with --triton.")
            given[name] = vars(options)[name]
    return given
