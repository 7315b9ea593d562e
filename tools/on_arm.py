"""Quantizes a few models here, and runs the results in another Python, which needs only torch.

    python tools/on_arm.py COMMAND...

tools/check-arm gives it an Arm Python under qemu. A result must be as accurate there as here, also at a
shape that calibration did not see. Each is tried under every engine. One that was made for another engine may
refuse to load, and a portable one may not.
"""

import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from zoo_models import Tagger, UNet, perceptron, settled

import jitquant
from jitquant.passes.backend.packing import using_engine
from jitquant.testing import sqnr

# Other kernels round some values the other way, so the results differ but must be as accurate.
DECIBELS_ALLOWED = 3.0

RUN_THERE = """
import platform, sys, torch
from pathlib import Path
torch.set_num_threads(1)
torch.set_grad_enabled(False)
print("torch", torch.__version__, "on", platform.machine(), "starts with", torch.backends.quantized.engine)
for archive in sorted(Path(sys.argv[1]).glob("*/*.pt")):
    for engine in set(torch.backends.quantized.supported_engines) - {"none"}:
        torch.backends.quantized.engine = engine
        try:
            model = torch.jit.load(archive)
        except torch.jit.Error as error:
            if archive.stem in ("portable", engine) or "jitquant: " not in str(error):
                raise
            print(f"{archive.parent.name}, {archive.stem}: refused under {engine}")
            continue
        outputs = [model(*arguments) for arguments in torch.load(archive.with_name("inputs"))]
        torch.save(outputs, archive.with_suffix(f".{engine}.outputs"))
"""

Sampler = Callable[[int, int], tuple[Any, ...]]


def mobile_block() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.Hardswish()),
        *(nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.BatchNorm2d(32), nn.ReLU6()),
        *(nn.Conv2d(32, 64, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    )


def images(batch: int, side: int) -> tuple[Any, ...]:
    return (torch.randn(batch, 3, side, side),)


def vectors(batch: int, length: int) -> tuple[Any, ...]:
    return (torch.randn(batch, length, 64),)


def sentences(batch: int, length: int) -> tuple[Any, ...]:
    return torch.randint(5000, (batch, length)), torch.randint(4, length, (batch,))


def cases() -> dict[str, tuple[nn.Module, Sampler]]:
    """Each model, and what makes its arguments from a batch size and a length."""
    return {
        "mobile_block": (settled(mobile_block(), *images(4, 16)), images),
        "unet": (settled(UNet((16, 32)), *images(4, 16)), images),
        "perceptron": (perceptron(64, 256, 256, 16)[:-1], vectors),
        "uncalibrated": (perceptron(64, 256, 256, 16)[:-1], vectors),
        "transformer_layer": (nn.TransformerEncoderLayer(64, 4, 256, batch_first=True), vectors),
        "lstm_tagger": (Tagger(), sentences),
    }


def write_case(model: nn.Module, sample: Sampler, folder: Path) -> dict[str, float]:
    """Writes the inputs, the float outputs and a result for each target. Gives each one's SQNR here."""
    calibration = None if folder.name == "uncalibrated" else [sample(2, 16) for _ in range(8)]
    inputs = [sample(2, 16), sample(1, 24)]
    expected = [model(*arguments) for arguments in inputs]
    folder.mkdir()
    torch.save(inputs, folder / "inputs")
    torch.save(expected, folder / "expected")
    scores = {}
    for target in ("portable", "qnnpack"):
        with using_engine("qnnpack"):
            result = jitquant.quantize(model, calibration, target=target, cost_model=False)
            result.save(folder / f"{target}.pt")
            scores[target] = sqnr(expected, [result(*arguments) for arguments in inputs])
    return scores


def is_as_accurate(folder: Path, target: str, here: float) -> bool:
    expected, verdicts = torch.load(folder / "expected"), []
    for outputs in sorted(folder.glob(f"{target}.*.outputs")):
        there, engine = sqnr(expected, torch.load(outputs)), outputs.name.split(".")[1]
        print(f"{folder.name}, {target}: {here:.1f} dB here, {there:.1f} dB there under {engine}")
        verdicts.append(there >= here - DECIBELS_ALLOWED)
    return bool(verdicts) and all(verdicts)


def main(python: Sequence[str]) -> int:
    warnings.filterwarnings("ignore", r".*torch\.jit.*deprecated")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        scores = {
            Path(scratch, name): write_case(model.eval(), sample, Path(scratch, name))
            for name, (model, sample) in cases().items()
        }
        subprocess.run([*python, "-I", "-W", "ignore", "-c", RUN_THERE, scratch], check=True)
        verdicts = [is_as_accurate(folder, *score) for folder in scores for score in scores[folder].items()]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
