"""Quantize a TorchScript archive, or a Hugging Face model.

Without --calibration, only what needs no data is quantized: linear and recurrent layers, embeddings
and some convolutions. The output's suffix picks its format: .pt2 for torch.export, .pte or .ptl for
phones, .onnx, or else TorchScript.

examples:
  jitquant quantize distilbert/distilgpt2 --hf --calibration lines.txt -o model.pt
  jitquant quantize model.pt --calibration samples.npy -o model.int8.pt
  jitquant quantize model.pt --calibration photos/ --imagenet -o model.int8.pt --report report.html
  jitquant quantize model.pt --calibration photos/ --imagenet -o model.pte
"""

import argparse
from pathlib import Path

from ..data.overwriting import check_outputs
from ..driver.trials import Trial
from ..export.formats import FORMATS, format_of
from ..hf.subject import Subject
from ..metrics.judge import Verdict
from ..passes.errors import CalibrationError
from ..reports import explain, summary, text
from ..reports.comparison import compare_as_planned
from ..runtime import shape_note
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
    format_ = format_of(options.output)
    settings = {**plan_options.given(options), "debug": options.debug}
    settings = format_.settings(settings) if format_ else settings
    if not options.samples and (options.report or format_):
        raise CalibrationError(
            f"To write {options.report or options.output} the model has to be run, so give --calibration. "
            "Or quantize to a .pt, then use jitquant compare or jitquant export."
        )
    subject = model_options.load(options, options.model, may_generate=not format_ or format_.holds_generators)
    model, inputs = subject.model, subject.samples
    winner = subject.quantized(progress=True, **settings)
    verdicts = winner.verdicts if winner.validator.samples else None
    plan, explanation = summary.plan_of(winner.module), explain(winner.module)
    notes = _write(winner, options, subject)

    before, after = subject.size_bytes, options.output.stat().st_size
    lines = [f"{options.output}: {text.size(before)} -> {text.size(after)}, for "]
    if format_ and not format_.runs_torchscript:
        lines[0] += format_.runtime
    else:
        lines[0] += plan.target
        lines[0] += f"; its kernels need torch {plan.oldest_torch} or later" if plan.quantized() else ""
    lines += [*summary.summarize(plan), _accuracy(verdicts), *notes]
    content = {
        "output": str(options.output),
        "size_bytes": [before, after],
        "oldest_torch": plan.oldest_torch,
        "accuracy": None if verdicts is None else {v.output: v.figures for v in verdicts},
        "explanation": explanation.to_json(),
    }
    if options.report and inputs:
        comparison = compare_as_planned(model, winner.module, inputs, winner.program, progress=True)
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


def _write(winner: Trial, options: argparse.Namespace, subject: Subject) -> list[str]:
    """Write the result, and give what the summary says about the file."""
    if (format_ := format_of(options.output)) is None:
        with subject.saved(subject.served(winner.take_module())) as archive:
            write(options.output, archive)
        return []
    result, inputs, files = subject.served(winner.module), subject.served_samples, subject.files
    if format_ is FORMATS[".pt2"]:
        files = files | shape_note.for_samples(result, inputs)
    own = {"named_outputs": options.hf} if format_ is FORMATS[".onnx"] else {}
    return format_.describe(format_.export(result, options.output, inputs, extra_files=files, **own))
