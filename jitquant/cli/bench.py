"""Time archives on one input, taking turns, and show where the time goes.

examples:
  jitquant bench model.pt model.int8.pt --shape 1,3,224,224 --threads 1
"""

import argparse
import os
from dataclasses import asdict
from pathlib import Path

import torch

from .. import models
from ..calibration import calls
from ..reports import text, timing
from . import samples
from .arguments import positive
from .outcome import Outcome

_OPS_SHOWN = 8


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", type=Path, nargs="+", metavar="model", help="TorchScript archives")
    parser.add_argument(
        "--seconds", type=positive(float), default=3.0, metavar="S", help="how long to time for (default: 3)"
    )
    samples.configure(parser, "--inputs", may_be_random=True)


def run(options: argparse.Namespace) -> Outcome:
    # Torch's profiler would log each start and stop.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    loaded = [models.load(path).eval() for path in options.models]
    call = next(calls(loaded[0], samples.read_or_invent(options, loaded[0], options.models)))
    # Tracing renames parameters, so archives of one model may differ in their keywords.
    call = call.positional(loaded[0])
    for path, model in zip(options.models, loaded, strict=True):
        models.run(model, call, f"{path} raised on the input")
    latencies = timing.latencies(loaded, call, options.seconds)

    entries, rows, profiles = [], [], []
    for path, model, latency in zip(options.models, loaded, latencies, strict=True):
        size, ops = path.stat().st_size, timing.profile(model, call)
        entries.append(
            {"model": str(path), "size_bytes": size, **asdict(latency), "ops": list(map(asdict, ops))}
        )
        times = map(text.milliseconds, (latency.median_ms, latency.p10_ms, latency.p90_ms))
        rows.append((path, text.size(size), *times, f"{latencies[0].median_ms / latency.median_ms:.2f}x"))
        slowest = [
            (o.op, f"{o.calls:g}", text.milliseconds(o.ms), text.percent(o.share)) for o in ops[:_OPS_SHOWN]
        ]
        profiles.append(text.table((text.printable(str(path)), "calls", "time", "share"), slowest))
    threads = torch.get_num_threads()
    overview = text.table((f"{threads} thread(s)", "size", "median", "10%", "90%", "speed"), rows)
    return Outcome("\n\n".join([overview, *profiles]), {"threads": threads, "models": entries})
