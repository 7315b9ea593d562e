"""``benchmark``: the latency of several archives on the same inputs, and the ops that take the time."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from ..passes.errors import ConfigError
from ..runtime import archives, models
from ..runtime.archive_formats import is_pt2
from ..runtime.calls import by_method, signature_of
from ..runtime.distinct_shapes import one_of_each_shape, shapes_of
from ..runtime.served import Served, first_with_graph
from . import text, timing

_OPS_SHOWN = 8


@dataclass(frozen=True)
class Benchmark:
    """Each of the ``models`` is a dict, as in the JSON of ``jitquant bench``. Printing gives tables."""

    threads: int
    models: list[dict[str, Any]]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        names, rows, profiles = [text.printable(model["model"]) for model in self.models], [], []
        for name, model in zip(names, self.models, strict=True):
            times = (text.milliseconds(model[key]) for key in ("median_ms", "p10_ms", "p90_ms"))
            rows.append((name, text.size(model["size_bytes"]), *times, _speed(model, self.models[0])))
            slowest = [
                (op["op"], f"{op['calls']:g}", text.milliseconds(op["ms"]), text.percent(op["share"]))
                for op in model["ops"][:_OPS_SHOWN]
            ]
            profiles.append(text.table((name, "calls", "time", "share"), slowest))
        tables = [text.table((f"{self.threads} thread(s)", "size", "median", "10%", "90%", "speed"), rows)]
        by_shape = [_row(*each) for each in zip(*(m["latency_by_shape"] for m in self.models), strict=True)]
        if len(by_shape) > 1:
            tables.append(text.table(("median, speed", *names), by_shape))
        return "\n\n".join(tables + profiles)


def _row(*latencies: dict[str, Any]) -> list[str]:
    cells = [f"{text.milliseconds(each['median_ms'])}, {_speed(each, latencies[0])}" for each in latencies]
    return [text.call(latencies[0]["method"], latencies[0]["shapes"]), *cells]


def _speed(latency: dict[str, Any], baseline: dict[str, Any]) -> str:
    return f"{baseline['median_ms'] / latency['median_ms']:.2f}x"


def benchmark(paths: Sequence[str | os.PathLike[str]], inputs: Any, *, seconds: float = 3.0) -> Benchmark:
    """Time archives and ``.pt2`` files in turns, each in its own runtime.

    They run on the first of ``inputs``, and on up to three of other shapes.
    """
    if not paths or not isinstance(paths, list | tuple):
        raise ConfigError("Give the archives to time as a list of paths.")
    files = list(map(Path, paths))
    first_file, first = first_with_graph(files)
    method, samples = next(iter(by_method(first, inputs).items()))
    calls = one_of_each_shape(first, method, list(samples) if isinstance(samples, Iterator) else samples)
    names = list(signature_of(first, method).positions)

    def runnable(file: Path) -> Any:
        if is_pt2(file):
            return Served(file, names)
        return (first if file is first_file else archives.load(file)).eval()

    loaded = list(map(runnable, files))
    for call in calls:
        for path, model in zip(paths, loaded, strict=True):
            models.run(model, call, f"{path} raised on the input")
    by_call = [timing.latencies(loaded, call, seconds / len(calls)) for call in calls]
    entries = [
        {
            "model": str(path),
            "size_bytes": Path(path).stat().st_size,
            **asdict(latencies[0]),
            "ops": list(map(asdict, timing.profile(model, calls[0]))),
            "latency_by_shape": [
                {"method": call.method, "shapes": shapes_of(call), **asdict(each)}
                for call, each in zip(calls, latencies, strict=True)
            ],
        }
        for path, model, latencies in zip(paths, loaded, zip(*by_call, strict=True), strict=True)
    ]
    return Benchmark(torch.get_num_threads(), entries)
