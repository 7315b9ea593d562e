"""Measures one model under jitquant and its peers, and prints a Markdown table.

The model is a TorchScript archive with one tensor as its result. CALIBRATION and TEST are files of
samples, or folders of images for a model trained on ImageNet. Top-1 accuracy is given if each test
image's name, or its folder's, is its class index. Latencies are medians, taken in turns so that a
busy machine slows all alike. They are taken on the first test sample, alone and in a batch, on test
samples of other shapes, and on the first one stretched to sizes that calibration did not see.
"""

import argparse
import contextlib
import importlib
import multiprocessing
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from contenders import CONTENDERS, Batch, Job, Runner, Shapes

from jitquant.passes import torchscript

THREADS = (1, 2)
BATCH_SIZES = (1, 16)


def resident_megabytes(field: str) -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e6


def footprint(name: str, folder: Path, sample: Path) -> tuple[float, float]:
    """Seconds to load, and peak megabytes to load and run, in a process that has done nothing else."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    importlib.import_module(CONTENDERS[name].runtime)
    batch, base, start = torch.load(sample), resident_megabytes("VmRSS"), time.perf_counter()
    run = CONTENDERS[name].load(folder, 1)
    seconds = time.perf_counter() - start
    with torch.no_grad():
        for _ in range(3):
            run(*batch)
    return seconds, resident_megabytes("VmHWM") - base


def latencies(runners: dict[str, Runner], batch: Batch, rounds: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in runners}
    is_single = len(batch[0]) == 1
    for round_ in range(rounds if is_single else max(rounds // 3, 1)):
        for name, run in runners.items():
            # TorchScript optimizes on its first calls, and the last contender has emptied the caches.
            for _ in range(3 if is_single else 2 * (round_ == 0)):
                run(*batch)
            for _ in range(5 if is_single else 1):
                start = time.perf_counter()
                run(*batch)
                times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(taken) for name, taken in times.items()}


def shapes_of(batch: Batch) -> Shapes:
    return tuple(tuple(x.shape) for x in batch)


def batch_of(size: int, test: list[Batch]) -> Batch:
    alike = [sample for sample in test if shapes_of(sample) == shapes_of(test[0])]
    return tuple(torch.cat(column) for column in zip(*(alike * size)[:size], strict=True))


def stretched(x: torch.Tensor, axes: Sequence[int], scale: float) -> torch.Tensor:
    """Repeats or drops elements, which suits pixels, tokens and masks alike."""
    for axis in (axis for axis in axes if axis < x.dim()):
        length = max(round(x.size(axis) * scale), 1)
        x = x.index_select(axis, torch.arange(length) * x.size(axis) // length)
    return x


def rescaled(model: Runner, sample: Batch, scale: float) -> list[Batch]:
    """The sample at another resolution or else another length, if the float model takes either."""
    for axes in ((2, 3, 4), (1,)):
        candidate = tuple(stretched(x, axes, scale) for x in sample)
        if shapes_of(candidate) != shapes_of(sample):
            with contextlib.suppress(RuntimeError, torch.jit.Error):
                model(*candidate)
                return [candidate]
    print(f"The float model takes no sample that is stretched by {scale}.", file=sys.stderr)
    return []


def other_shapes(model: Runner, test: list[Batch], scales: Sequence[float]) -> list[Batch]:
    """One batch for each shape to time besides the first test sample's."""
    from jitquant.runtime.calls import Call
    from jitquant.runtime.shapes import of_distinct_shapes

    found = [call.args for call in of_distinct_shapes(Call("forward", sample, {}) for sample in test)]
    found += [batch for scale in scales for batch in rescaled(model, test[0], scale)]
    by_shape = {shapes_of(batch): batch for batch in found}
    return [by_shape[shapes] for shapes in sorted(by_shape.keys() - {shapes_of(test[0])})]


def timings(test: list[Batch], others: list[Batch], seen: set[Shapes], threads: int) -> dict[str, Batch]:
    """The batch behind each column of latencies. Other shapes are timed on one thread only."""
    on = f"{threads} thread{'s' * (threads > 1)}"
    columns = {f"ms, batch {size}, {on}": batch_of(size, test) for size in BATCH_SIZES}
    for batch in others if threads == 1 else []:
        shapes = " ".join("x".join(map(str, shape)) for shape in dict.fromkeys(shapes_of(batch)))
        columns[f"ms, {shapes}{'' if shapes_of(batch) in seen else ' (unseen)'}, {on}"] = batch
    return columns


def labels_of(folder: Path, count: int) -> torch.Tensor | None:
    files = sorted(path for path in folder.rglob("*") if path.is_file()) if folder.is_dir() else []
    for names in ([path.parent.name for path in files], [path.stem for path in files]):
        if len(files) == count and all(name.isdecimal() for name in names):
            return torch.tensor([int(name) for name in names])
    return None


def quality(
    outputs: list[torch.Tensor], expected: list[torch.Tensor], labels: torch.Tensor | None
) -> dict[str, str]:
    actual, exact = (torch.cat([x.flatten() for x in side]) for side in (outputs, expected))
    sqnr = 10 * torch.log10(exact.square().sum() / (actual - exact).square().sum())
    figures = {"SQNR, dB": f"{sqnr:.1f}" if sqnr < 90 else "exact"}
    if labels is not None:
        figures["Top-1, %"] = f"{100 * (torch.cat(outputs).argmax(1) == labels).float().mean():.1f}"
    return figures


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "calibration", "test"):
        parser.add_argument(name, type=Path, metavar=name.upper())
    parser.add_argument("--dynamic", action="store_true", help="run the peers in their mode for transformers")
    parser.add_argument(
        "--only", type=lambda text: text.split(","), default=list(CONTENDERS), help=", ".join(CONTENDERS)
    )
    parser.add_argument("--rounds", type=int, default=9, help="turns at batch 1; a third as many at batch 16")
    parser.add_argument(
        "--scales", type=float, nargs="*", default=[0.5, 1.5],
        help="by how much to stretch a sample's resolution or length (default: 0.5 1.5)",
    )  # fmt: skip
    options = parser.parse_args()
    if unknown := [name for name in options.only if name not in CONTENDERS]:
        parser.error(f"there is no contender {unknown[0]}")
    return options


def read(path: Path, model: Path) -> list[Batch]:
    import jitquant

    images = replace(jitquant.ImageFormat.imagenet(), resize=224)
    samples = jitquant.read_samples(path, model, images=images if path.is_dir() else None)
    return [
        tuple(s.values()) if isinstance(s, dict) else s if isinstance(s, tuple) else (s,) for s in samples
    ]


def measure(options: argparse.Namespace, scratch: Path) -> dict[str, dict[str, str]]:
    calibration, test = read(options.calibration, options.model), read(options.test, options.model)
    others = other_shapes(torchscript.load(options.model).eval(), test, options.scales)
    batches = [*calibration, *test, *others, batch_of(max(BATCH_SIZES), test)]
    job = Job(options.model, calibration, options.dynamic, list(map(shapes_of, batches)))
    rows: dict[str, dict[str, str]] = {name: {} for name in options.only}
    seconds = {}
    torch.set_num_threads(1)
    for name in rows:
        (scratch / name).mkdir()
        start = time.perf_counter()
        CONTENDERS[name].build(job, scratch / name)
        seconds[name] = time.perf_counter() - start
    for threads in THREADS:
        torch.set_num_threads(threads)
        runners = {name: CONTENDERS[name].load(scratch / name, threads) for name in rows}
        for column, batch in timings(test, others, set(map(shapes_of, calibration)), threads).items():
            for name, milliseconds in latencies(runners, batch, options.rounds).items():
                rows[name][column] = f"{milliseconds:.1f}"

    model, labels = job.model(), labels_of(options.test, len(test))
    expected = [model(*batch) for batch in test]
    torch.save(test[0], scratch / "sample.pt")
    for name, row in rows.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            load, peak = fresh.submit(footprint, name, scratch / name, scratch / "sample.pt").result()
        size = sum(path.stat().st_size for path in (scratch / name).iterdir()) / 1e6
        row |= {"File, MB": f"{size:.1f}", "Load, s": f"{load:.2f}", "Peak, MB": f"{peak:.0f}"}
        row["Build, s"] = f"{seconds[name]:.1f}"
        outputs = expected if name == "float" else [runners[name](*batch) for batch in test]
        row |= quality(outputs, expected, labels)
    return rows


def main() -> None:
    options = parse_arguments()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        rows = measure(options, Path(scratch))
    columns = list(next(iter(rows.values())))
    print(f"| | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(row.values())} |")


if __name__ == "__main__":
    main()
