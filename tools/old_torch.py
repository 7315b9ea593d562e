"""Checks that each target's results load and give the same values in the oldest torch that it names.

    micromamba create -p old -c conda-forge 'pytorch=2.7.1=cpu_generic*'
    python tools/old_torch.py old/bin/python

Results are made with ``oldest_torch`` set to that Python's version. A target that refuses it is passed over.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from zoo import kernel_library

import jitquant
from jitquant.passes.backend.packing import using_engine
from jitquant.testing import sqnr

TARGETS = {"server": "x86", "portable": "x86", "x86": "x86", "fbgemm": "fbgemm"}
TARGETS |= {"onednn": "onednn", "qnnpack": "qnnpack", "reference": "x86", "turbo": "x86"}
# Old kernels round some values the other way, so the results differ but must be as accurate.
DECIBELS_ALLOWED = 3.0

RUN_IN_OLD_TORCH = """
import pathlib, sys, torch
for path in pathlib.Path(sys.argv[1]).glob("*.pt"):
    engine, inputs = torch.load(path.with_suffix(".in"))
    torch.backends.quantized.engine = engine
    try:
        if path.stem.endswith("turbo"):
            torch.ops.load_library(sys.argv[2])
        model = torch.jit.load(path)
        torch.save([model(x) for x in 3 * inputs][-len(inputs):], path.with_suffix(".out"))
    except Exception as error:
        print(path.stem, str(error).strip()[-300:])
"""


class Images(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU6(), nn.MaxPool2d(2))
        self.widen = nn.Sequential(nn.Conv2d(32, 192, 1), nn.Hardswish())
        self.mix = nn.Sequential(nn.Conv2d(192, 192, 3, padding=1, groups=192), nn.SiLU())
        self.narrow, self.last = nn.Conv2d(192, 32, 1), nn.Conv2d(64, 48, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        y = torch.relu(self.narrow(self.mix(self.widen(x))) + x)
        return self.last(torch.cat([x, y], 1))


class Tokens(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table, self.gru = nn.Embedding(100, 64), nn.GRU(64, 64, batch_first=True)
        self.block = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))

    def forward(self, x: Tensor) -> Tensor:
        return self.block(self.gru(self.table(x))[0])


def models() -> Iterator[tuple[str, nn.Module, list[Tensor], bool]]:
    """Each with its inputs, and whether it is calibrated on the first."""
    tokens = [torch.randint(100, shape) for shape in ((8, 16), (1, 1), (2, 3))]
    sequences = nn.Sequential(nn.Conv1d(8, 64, 3), nn.ReLU(), nn.Conv1d(64, 64, 1), nn.ReLU())
    volumes = nn.Sequential(nn.Conv3d(4, 8, 3), nn.ReLU(), nn.Conv3d(8, 8, 1))
    yield "images", Images(), [torch.rand(4, 3, 16, 16), torch.rand(1, 3, 10, 24)], True
    yield "sequences", sequences, [torch.rand(4, 8, 40), torch.rand(1, 8, 9)], True
    yield "volumes", volumes, [torch.rand(2, 4, 8, 8, 8)], True
    yield "static tokens", Tokens(), tokens, True
    yield "dynamic tokens", Tokens(), tokens, False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("python", help="a Python that has the old torch")
    python = parser.parse_args().python
    version = subprocess.check_output([python, "-c", "import torch; print(torch.__version__)"], text=True)
    torch.manual_seed(0)
    expected = {}
    with tempfile.TemporaryDirectory() as name, torch.no_grad():
        folder = Path(name)
        for title, model, inputs, calibrated in models():
            for target, engine in TARGETS.items():
                data = inputs[:1] if calibrated else None
                try:
                    result = jitquant.quantize(
                        model.eval(), data, target=target, cost_model=False, oldest_torch=version.strip()
                    )
                except jitquant.ConfigError:
                    continue
                path = folder / f"{title} for {target}.pt"
                result.save(str(path))
                torch.save((engine, inputs), path.with_suffix(".in"))
                wanted = [model(x) for x in inputs]
                with using_engine(engine):
                    expected[path] = wanted, sqnr(wanted, [result(x) for x in inputs])
        subprocess.run([python, "-W", "ignore", "-c", RUN_IN_OLD_TORCH, folder, kernel_library()], check=True)
        failures = 0
        for path, (wanted, here) in expected.items():
            output = path.with_suffix(".out")
            there = sqnr(wanted, torch.load(output)) if output.exists() else float("nan")
            failures += not there >= here - DECIBELS_ALLOWED
            print(f"{path.stem}: {here:.1f} dB here, {there:.1f} dB in torch {version.strip()}")
    print(f"{failures} of {len(expected)} results failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
