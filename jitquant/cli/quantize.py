"""Quantize a TorchScript archive, or a Hugging Face model.

Without --calibration, only what needs no data is quantized: linear and recurrent layers, embeddings
and some convolutions. The output's suffix picks its format: .ptl for phones, .onnx, or else TorchScript.

examples:
  jitquant quantize distilbert/distilgpt2 --hf --calibration lines.txt -o model.pt
  jitquant quantize model.pt --calibration samples.npy -o model.int8.pt
  jitquant quantize model.pt --calibration photos/ --imagenet -o model.int8.pt --report report.html
"""

import argparse
from pathlib import Path
from typing import Any

from torch.jit import ScriptModule

from .. import compiler
from ..data.overwriting import check_outputs
from ..export import export_mobile, export_onnx
from ..export.mobile import check_target
from ..export.onnx import settings_for_onnx
from ..hf.subject import Subject
from ..metrics.judge import Verdict
from ..options import Options
from ..passes.errors import CalibrationError
from ..reports import explain, summary, text
from ..reports.comparison import compare_as_planned
from ..runtime.files import write
from . import model_options, plan_options, sample_options
from .outcome import Outcome


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a TorchScript archive, or with --hf a name or a folder")
    parser.add_argument("-o", "--output", type=Path, required=True, help="where to write the result")
    parser.add_argument(
        "--report", type=Path, metavar="REPORT.html", help="also compare the models, and write that as a page"
    )
    parser.add_argument(
        "--debug",
        action="store_true",
        help="write the reference graph: float ops between quantize and dequantize",
    )
    model_options.configure(parser)
    sample_options.configure(parser, "--calibration")
    plan_options.configure(parser)


def run(options: argparse.Namespace) -> Outcome:
    outputs = [options.output, options.report, vars(options).get("save_recipe")]
    check_outputs(outputs, [*model_options.paths(options, options.model), vars(options).get("config")])
    suffix = options.output.suffix.lower()
    settings = _settings(options, suffix)
    if not options.samples and (options.report or suffix in (".ptl", ".onnx")):
        raise CalibrationError(
            f"To write {options.report or options.output} the model has to be run, so give --calibration. "
            "Or quantize to a .pt, then use jitquant compare or jitquant export."
        )
    subject = model_options.load(options, options.model, may_generate=suffix != ".onnx")
    model, inputs = subject.model, subject.samples
    winner = compiler.quantize(model, inputs, Options(progress=True, **settings))
    result, verdicts = winner.module, winner.verdicts if winner.validator.samples else None
    _write(subject.served(result), options, suffix, subject)

    before, after = subject.size_bytes, options.output.stat().st_size
    plan = summary.plan_of(result)
    runtime = "ONNX Runtime" if suffix == ".onnx" else plan.target
    lines = [f"{options.output}: {text.size(before)} -> {text.size(after)}, for {runtime}"]
    if plan.quantized() and suffix != ".onnx":
        lines[0] += f"; its kernels need torch {plan.oldest_torch} or later"
    lines += [*summary.summarize(plan), _accuracy(verdicts)]
    content = {
        "output": str(options.output),
        "size_bytes": [before, after],
        "oldest_torch": plan.oldest_torch,
        "accuracy": None if verdicts is None else {v.output: v.figures for v in verdicts},
        "explanation": explain(result).to_json(),
    }
    if options.report and inputs:
        comparison = compare_as_planned(model, result, inputs, winner.program, progress=True)
        title = f"{options.output.name} against {options.model.name}, on its calibration data"
        comparison.save_report(options.report, title=title, min_sqnr=settings.get("min_sqnr"))
        lines.append(f"{options.report}: {text.decibels(comparison.sqnr)} on the calibration data")
        content["comparison"] = comparison.to_json()
    return Outcome("\n".join(lines), content)


def _accuracy(verdicts: list[Verdict] | None) -> str:
    if verdicts is None:
        return "accuracy was not measured, as there are no samples; give --calibration"
    if not verdicts:
        return "on calibration samples, no output differs from the float model's by more than chance"
    worst = f", the worst of {len(verdicts)} outputs," if len(verdicts) > 1 else ""
    return f"on calibration samples, {verdicts[0].output}{worst} has {' and '.join(verdicts[0].figures)}"


def _settings(options: argparse.Namespace, suffix: str) -> dict[str, Any]:
    settings = {**plan_options.given(options), "debug": options.debug}
    is_open = settings.get("target", "auto") == "auto"
    if suffix == ".ptl":
        settings.update({"target": "qnnpack"} if is_open else {})
        check_target(settings["target"])
    elif suffix == ".onnx":
        settings = settings_for_onnx(settings)
    return settings


def _write(result: ScriptModule, options: argparse.Namespace, suffix: str, subject: Subject) -> None:
    output, inputs = options.output, subject.served_samples
    if suffix == ".ptl" and inputs:
        export_mobile(result, output, inputs, extra_files=subject.files)
    elif suffix == ".onnx" and inputs:
        export_onnx(result, output, inputs, named_outputs=options.hf, extra_files=subject.files)
    else:
        write(output, subject.archive_of(result))
