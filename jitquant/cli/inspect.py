"""Show each op's scheme and kernel, or why it stays float.

A result of jitquant says what was done to it. On a float model this is a dry run of quantize,
with the same options.

examples:
  jitquant inspect model.int8.pt
  jitquant inspect model.pt --calibration samples.npy --target qnnpack
"""

import argparse
from pathlib import Path

from ..data.overwriting import check_outputs
from ..reports import explain
from . import model_options, plan_options, sample_options
from .outcome import Outcome


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="an archive or a .pt2, float or quantized; see --hf")
    parser.add_argument("--all", action="store_true", help="list every op, with no block folded")
    model_options.configure(parser)
    sample_options.configure(parser, "--calibration")
    plan_options.configure(parser)


def run(options: argparse.Namespace) -> Outcome:
    check_outputs(
        [vars(options).get("save_recipe")],
        [*model_options.paths(options, options.model), vars(options).get("config")],
    )
    settings, subject = plan_options.given(options), model_options.load(options, options.model)
    explanation = explain(subject.model, subject.samples, progress=True, **settings)
    return Outcome(explanation.in_full() if options.all else str(explanation), explanation.to_json())
