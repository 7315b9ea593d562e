"""What is measured in a process that has done nothing else. This module imports only jitquant."""

import contextlib
import multiprocessing
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import jitquant
from jitquant import cli


def in_fresh_process(function: Callable[..., dict[str, float]], *arguments: Any) -> dict[str, float]:
    context, threads = multiprocessing.get_context("spawn"), torch.get_num_threads()
    with ProcessPoolExecutor(1, context, _set_threads, (threads,)) as process:
        return process.submit(function, *arguments).result()


def cost_of_command(arguments: list[str]) -> dict[str, float]:
    with contextlib.redirect_stdout(sys.stderr):
        if code := cli.main(arguments):
            raise RuntimeError(f"jitquant {' '.join(arguments)} ended with status {code}")
    return {"cpu_seconds": round(time.process_time(), 1), "peak_mb": _resident("VmHWM")}


def cost_of_loading(path: Path) -> dict[str, float]:
    before, start = _resident("VmRSS"), time.perf_counter()
    model = jitquant.load(path)
    seconds = time.perf_counter() - start
    cost = {
        "seconds": seconds,
        "peak_mb": _resident("VmHWM") - before,
        "kept_mb": _resident("VmRSS") - before,
    }
    del model
    return cost


def _set_threads(count: int) -> None:
    torch.set_num_threads(count)


def _resident(field: str) -> int:
    """In megabytes."""
    (kilobytes,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return round(int(kilobytes) * 1024 / 1e6)
