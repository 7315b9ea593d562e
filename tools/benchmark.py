"""Measures one model under jitquant and its peers, and prints a Markdown table.

The model is a TorchScript archive with one tensor as its result. CALIBRATION and TEST are files of
samples, or folders of images for a model trained on ImageNet. Top-1 accuracy is given if each test
image's name, or its folder's, is its class index. Latencies are medians, taken in turns so that a
busy machine slows all alike.
"""

import argparse
import importlib
import multiprocessing
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from contenders import CONTENDERS, Batch, Job, Runner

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


def labels_of(folder: Path, count: int) -> torch.Tensor | None:
    files = sorted(path for path in folder.rglob("*") if path.is_file()) if folder.is_dir() else []
    for names in ([path.parent.name for path in files], [path.stem for path in files]):
        if len(files) == count and all(name.isdecimal() for name in names):
            return torch.tensor([int(name) for name in names])
    return None


def quality(outputs: torch.Tensor, expected: torch.Tensor, labels: torch.Tensor | None) -> dict[str, str]:
    sqnr = 10 * torch.log10(expected.square().sum() / (outputs - expected).square().sum())
    figures = {"SQNR, dB": f"{sqnr:.1f}" if sqnr < 90 else "exact"}
    if labels is not None:
        figures["Top-1, %"] = f"{100 * (outputs.argmax(1) == labels).float().mean():.1f}"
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
    job = Job(options.model, read(options.calibration, options.model), options.dynamic)
    test = read(options.test, options.model)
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
        for size in BATCH_SIZES:
            batch = tuple(torch.cat(column) for column in zip(*(test * size)[:size], strict=True))
            for name, milliseconds in latencies(runners, batch, options.rounds).items():
                rows[name][f"ms, batch {size}, {threads} thread{'s' * (threads > 1)}"] = f"{milliseconds:.1f}"

    model, labels = job.model(), labels_of(options.test, len(test))
    expected = torch.cat([model(*batch) for batch in test])
    torch.save(test[0], scratch / "sample.pt")
    for name, row in rows.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            load, peak = fresh.submit(footprint, name, scratch / name, scratch / "sample.pt").result()
        size = sum(path.stat().st_size for path in (scratch / name).iterdir()) / 1e6
        row |= {"File, MB": f"{size:.1f}", "Load, s": f"{load:.2f}", "Peak, MB": f"{peak:.0f}"}
        row["Build, s"] = f"{seconds[name]:.1f}"
        outputs = expected if name == "float" else torch.cat([runners[name](*batch) for batch in test])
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
