"""Time archives and .pt2 files, taking turns, and show where the time goes.

They run on the first sample, and on up to three of other shapes.

examples:
  jitquant bench model.pt model.int8.pt --shape 1,3,224,224 --threads 1
  jitquant bench model.pt model.int8.pt --inputs samples/
"""

import argparse
import os
from pathlib import Path

from ..reports import benchmark
from ..runtime.served import first_with_graph
from . import sample_options
from .option_types import positive
from .outcome import Outcome


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", type=Path, nargs="+", metavar="model", help="archives or .pt2 files")
    parser.add_argument(
        "--seconds", type=positive(float), default=3.0, metavar="S", help="how long to time for (default: 3)"
    )
    sample_options.configure(parser, "--inputs", may_be_random=True)


def run(options: argparse.Namespace) -> Outcome:
    # Torch's profiler would log each start and stop.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    inputs = sample_options.read_or_invent(options, first_with_graph(options.models)[1], options.models)
    result = benchmark(options.models, inputs, seconds=options.seconds)
    return Outcome(str(result), result.to_json())
