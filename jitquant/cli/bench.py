"""Time archives, taking turns, and show where the time goes.

They run on the first sample, and on up to three of other shapes.

examples:
  jitquant bench model.pt model.int8.pt --shape 1,3,224,224 --threads 1
  jitquant bench model.pt model.int8.pt --inputs samples/
"""

import argparse
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from ..reports import text, timing
from ..runtime import archives, models
from ..runtime.calls import Call
from ..runtime.distinct_shapes import shapes_of
from . import sample_options
from .option_types import positive
from .outcome import Outcome

_OPS_SHOWN = 8


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", type=Path, nargs="+", metavar="model", help="TorchScript archives")
    parser.add_argument(
        "--seconds", type=positive(float), default=3.0, metavar="S", help="how long to time for (default: 3)"
    )
    sample_options.configure(parser, "--inputs", may_be_random=True)


def run(options: argparse.Namespace) -> Outcome:
    # Torch's profiler would log each start and stop.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    loaded = [archives.load(path).eval() for path in options.models]
    method, inputs = next(iter(sample_options.read_or_invent(options, loaded[0], options.models).items()))
    calls = sample_options.one_of_each_shape(loaded[0], method, inputs)
    for call in calls:
        for path, model in zip(options.models, loaded, strict=True):
            models.run(model, call, f"{path} raised on the input")
    by_call = [timing.latencies(loaded, call, options.seconds / len(calls)) for call in calls]
    by_model = zip(*by_call, strict=True)

    entries, rows, profiles = [], [], []
    for path, model, latencies in zip(options.models, loaded, by_model, strict=True):
        size, latency, ops = path.stat().st_size, latencies[0], timing.profile(model, calls[0])
        entries.append(
            {
                "model": str(path),
                "size_bytes": size,
                **asdict(latency),
                "ops": list(map(asdict, ops)),
                "latency_by_shape": [
                    {"method": call.method, "shapes": shapes_of(call), **asdict(each)}
                    for call, each in zip(calls, latencies, strict=True)
                ],
            }
        )
        times = map(text.milliseconds, (latency.median_ms, latency.p10_ms, latency.p90_ms))
        rows.append((path, text.size(size), *times, _speed(latency, by_call[0][0])))
        slowest = [
            (o.op, f"{o.calls:g}", text.milliseconds(o.ms), text.percent(o.share)) for o in ops[:_OPS_SHOWN]
        ]
        profiles.append(text.table((text.printable(str(path)), "calls", "time", "share"), slowest))
    threads = torch.get_num_threads()
    overview = text.table((f"{threads} thread(s)", "size", "median", "10%", "90%", "speed"), rows)
    by_shape = [_table_by_shape(options.models, calls, by_call)] if len(calls) > 1 else []
    return Outcome("\n\n".join([overview, *by_shape, *profiles]), {"threads": threads, "models": entries})


def _table_by_shape(paths: Sequence[Path], calls: Sequence[Call], by_call: list[list[timing.Latency]]) -> str:
    rows = []
    for call, latencies in zip(calls, by_call, strict=True):
        cells = [f"{text.milliseconds(each.median_ms)}, {_speed(each, latencies[0])}" for each in latencies]
        rows.append((text.call(call.method, shapes_of(call)), *cells))
    return text.table(("median, speed", *(text.printable(str(path)) for path in paths)), rows)


def _speed(latency: timing.Latency, baseline: timing.Latency) -> str:
    return f"{baseline.median_ms / latency.median_ms:.2f}x"
