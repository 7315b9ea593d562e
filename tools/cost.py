"""Measures what quantizing costs: time by the depth of a net, and peak memory. Linux only.

Each figure comes from a process of its own. Memory is measured on the zoo's DistilBERT.
"""

import argparse
import itertools
import multiprocessing
import re
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from zoo_models import MODELS

import jitquant
from jitquant.passes import torchscript


def conv_net(blocks: int) -> torch.jit.ScriptModule:
    layers = [
        nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(blocks)
    ]
    return torchscript.script(nn.Sequential(*layers).eval())


def seconds(blocks: int, drop_in: bool) -> float:
    """Processor time, after a first small net has paid for what is done once."""
    samples = [torch.randn(1, 8, 16, 16) for _ in range(2)]
    for model in (conv_net(2), conv_net(blocks)):
        start = time.process_time()
        if drop_in:
            qconfigs = {"": jitquant.get_default_qconfig()}
            jitquant.quantize_jit(model, qconfigs, lambda prepared, xs: [prepared(x) for x in xs], [samples])
        else:
            jitquant.quantize(model, samples, cost_model=False)
    return time.process_time() - start


def resident_bytes(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def peak_memory(archive: Path, samples: list[Any], count: int) -> float:
    """As a multiple of the archive's size. The float model itself is part of it."""
    base = resident_bytes("VmRSS")
    jitquant.quantize(archive, itertools.islice(itertools.cycle(samples), count) if count else None)
    return (resident_bytes("VmHWM") - base) / archive.stat().st_size


def set_up() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore")


def alone(function: Callable[..., float], *arguments: Any) -> float:
    with multiprocessing.get_context("spawn").Pool(1, set_up) as pool:
        return pool.apply(function, arguments)


def report_time() -> None:
    for name, drop_in in (("quantize", False), ("quantize_jit", True)):
        short, long = (alone(seconds, blocks, drop_in) for blocks in (100, 1000))
        print(
            f"{name}: 100 blocks {short:.1f} s, 1,000 blocks {long:.1f} s, {long / short:.1f} times",
            flush=True,
        )


def report_memory() -> None:
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model, samples = MODELS["distilbert"]()
        model.save(archive := Path(folder) / "float.pt")
        del model
        for count in (0, 8, 128):
            print(
                f"{count} samples: {alone(peak_memory, archive, samples, count):.2f} times the model",
                flush=True,
            )


if __name__ == "__main__":
    reports = {"time": report_time, "memory": report_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", choices=reports)
    reports[parser.parse_args().figure]()
