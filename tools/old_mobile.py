"""Checks that exports run in the lite interpreter of an old torch, as the last phone runtimes are old.

    python3.11 -m venv old && old/bin/pip install torch==2.1.2 'numpy<2'
    python tools/old_mobile.py old/bin/python resnet18.pt mobilenet_v2.pt

It tries an LSTM of its own, and each archive that is given on 224x224 images.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn

import jitquant
from jitquant.export.mobile import FORMATS
from jitquant.passes.backend.packing import using_engine
from jitquant.testing import sqnr

# Old kernels round some values the other way, so the results differ but must be as accurate.
DECIBELS_ALLOWED = 3.0

RUN_IN_OLD_TORCH = """
import sys, torch
from torch.jit.mobile import _load_for_lite_interpreter
torch.backends.quantized.engine = "qnnpack"
model, given, result = sys.argv[1:]
torch.save(_load_for_lite_interpreter(model)(torch.load(given)), result)
print(torch.__version__)
"""


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(1000, 64)
        self.lstm = nn.LSTM(64, 128, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(256, 20)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.table(tokens))[0])


def check(old_python: str, name: str, model: nn.Module, inputs: list[Tensor], folder: Path) -> bool:
    files = [folder / "model.ptl", folder / "input.pt", folder / "output.pt"]
    torch.save(inputs[0], files[1])
    exact, passed = model(inputs[0]), True
    for target, form in itertools.product(("qnnpack", "portable"), FORMATS):
        with using_engine("qnnpack"), torch.no_grad():
            quantized = jitquant.quantize(model, inputs, target=target, cost_model=False)
            expected = quantized(inputs[0])
        jitquant.export_mobile(quantized, files[0], inputs, format=form)
        command = [old_python, "-I", "-c", RUN_IN_OLD_TORCH, *map(str, files)]
        version = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()
        here, there = sqnr(exact, expected), sqnr(exact, torch.load(files[2]))
        print(f"{name}, {target}, {form}: {here:.1f} dB from float here, {there:.1f} dB in torch {version}")
        passed &= there >= here - DECIBELS_ALLOWED
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("old_python", help="an interpreter that has the old torch")
    parser.add_argument("archives", type=Path, nargs="*", help="float image models")
    options = parser.parse_args()
    torch.manual_seed(0)
    cases = [("LSTM", Tagger().eval(), [torch.randint(1000, (1, 12)) for _ in range(2)])]
    cases += [
        (path.stem, jitquant.load(path), [torch.randn(1, 3, 224, 224) for _ in range(2)])
        for path in options.archives
    ]
    with tempfile.TemporaryDirectory() as folder:
        return 0 if all([check(options.old_python, *case, Path(folder)) for case in cases]) else 1


if __name__ == "__main__":
    sys.exit(main())
