"""Write an archive for phones (.ptl) or as ONNX (.onnx).

The file is run and checked before it is kept. That takes inputs, unless the archive came from
jitquant quantize with --calibration, which notes their shapes.

examples:
  jitquant export model.qnnpack.pt -o model.ptl --operators ops.yaml
  jitquant export model.reference.pt -o model.onnx --inputs samples.npy

A phone needs a float model, or one for --target qnnpack or portable. ONNX needs a reference graph,
from --target reference. jitquant quantize makes either in one step, given such an output.
"""

import argparse
from dataclasses import asdict
from pathlib import Path

from ..data.overwriting import check_outputs
from ..export import MobileExport, OnnxExport, export_mobile, export_onnx
from ..export.mobile import FORMATS, check_target
from ..passes.errors import ConfigError
from ..reports import text
from ..runtime import archives, engines
from ..runtime.files import write
from . import sample_options
from .option_types import names
from .outcome import Outcome


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a TorchScript archive")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a name ending in .ptl or .onnx")
    group = parser.add_argument_group("phones")
    group.add_argument("--format", choices=FORMATS, help="default: zip; a flatbuffer loads faster")
    group.add_argument("--methods", type=names, metavar="A,B", help="the methods to export (default: all)")
    group.add_argument("--bundle-inputs", action="store_true", help="store up to 4 samples in the file")
    group.add_argument(
        "--operators", type=Path, metavar="OPS.yaml", help="list the ops for a selective build"
    )
    group = parser.add_argument_group("ONNX")
    group.add_argument("--named-outputs", action="store_true", help="name outputs after their keys or fields")
    sample_options.configure(parser, "--inputs", may_be_random=True)


def run(options: argparse.Namespace) -> Outcome:
    check_outputs([options.output, options.operators], [options.model, *sample_options.paths(options)])
    suffix = options.output.suffix.lower()
    if suffix not in (".ptl", ".onnx"):
        raise ConfigError(f"The output's name must end in .ptl or .onnx, and {options.output} does not.")
    report = _for_phones(options) if suffix == ".ptl" else _as_onnx(options)
    runtime = "the lite interpreter" if suffix == ".ptl" else "ONNX Runtime"
    line = f"{options.output}: {text.size(report.size_bytes)}, checked in {runtime}"
    line += "" if report.sqnr is None else f" ({text.decibels(report.sqnr)})"
    return Outcome(line, {"output": str(options.output), **asdict(report)})


def _for_phones(options: argparse.Namespace) -> MobileExport:
    if options.named_outputs:
        raise ConfigError("--named-outputs applies only to an .onnx file.")
    model = archives.load(options.model)
    check_target(engines.target_of(model))
    inputs = sample_options.read_or_invent(options, model, [options.model])
    if options.methods and not options.samples:
        inputs = {method: items for method, items in inputs.items() if method in options.methods}
    report = export_mobile(
        model,
        options.output,
        inputs,
        methods=options.methods,
        format=options.format or "zip",
        bundle_inputs=options.bundle_inputs,
        extra_files=archives.extra_files(options.model),
    )
    if options.operators:
        write(options.operators, "".join(f"- {name}\n" for name in report.operators).encode())
    return report


def _as_onnx(options: argparse.Namespace) -> OnnxExport:
    if options.format or options.methods or options.bundle_inputs or options.operators:
        raise ConfigError("--format, --methods, --bundle-inputs and --operators apply only to a .ptl file.")
    model = archives.load(options.model)
    inputs = sample_options.read_or_invent(options, model, [options.model])
    files = archives.extra_files(options.model)
    return export_onnx(model, options.output, inputs, named_outputs=options.named_outputs, extra_files=files)
