"""Prints the share of one core's peak that each kind of layer reaches on the turbo kernels.

The peak is the rate of dot products that stay in registers. It is measured again beside each layer, as the
clock drifts. Taps in the padding count as work, though they are passed over, so a share can exceed 100%.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from jitquant.passes.backend.turbo_library import LIBRARY, NAMESPACE

OPS = getattr(torch.ops, NAMESPACE)
ROUNDS = 41

# A call, and the multiply-adds that it stands for.
Work = tuple[Callable[[], object], int]


def packed(*shape: int, groups: int = 1) -> torch.Tensor:
    levels = torch.randint(-64, 64, shape, dtype=torch.int8)
    return OPS.pack(levels, torch.full(shape[:1], 1e-3), torch.zeros(shape[0]), groups)  # type: ignore[no-any-return]


@dataclass
class Convolution:
    inputs: int
    outputs: int
    side: int
    window: int = 1
    stride: int = 1
    groups: int = 1
    activation: str = "relu"
    is_transposed: bool = False

    def __str__(self) -> str:
        stride = f", stride {self.stride}" if self.stride > 1 else ""
        return f"{self.window}x{self.window}{stride}, {self.inputs} to {self.outputs}, on {self.side}²"

    def work(self) -> Work:
        shape = (self.outputs, self.inputs // self.groups, self.window, self.window)
        x = torch.randint(256, (1, self.side, self.side, self.inputs), dtype=torch.uint8).permute(0, 3, 1, 2)
        padding, extra = (0, [0, 0]) if self.is_transposed else (self.window // 2, None)
        geometry = [self.stride] * 2, [padding] * 2, [1, 1], extra
        weights = packed(*shape, groups=self.groups)
        call = partial(OPS.convolution, x, 0.1, 0, weights, *geometry, self.activation, 0, 0, 0.1, 0)
        pixels = (self.side if self.is_transposed else self.side // self.stride) ** 2
        return call, pixels * torch.Size(shape).numel()


@dataclass
class Linear:
    inputs: int
    outputs: int
    rows: int
    activation: str = "none"

    def __str__(self) -> str:
        return f"{self.inputs} to {self.outputs}, {self.rows} rows"

    def work(self) -> Work:
        x, factors = torch.randn(self.rows, self.inputs), torch.ones(self.inputs)
        weights = packed(self.outputs, self.inputs)
        call = partial(OPS.dynamic_linear, x, weights, factors, True, self.activation, 0, 0)
        return call, self.rows * self.inputs * self.outputs


LAYERS: list[tuple[str, Convolution | Linear]] = [
    ("Stem", Convolution(3, 64, 224, 7, 2)),
    ("Stem", Convolution(3, 32, 224, 3, 2)),
    ("Dense", Convolution(64, 64, 56, 3)),
    ("Dense", Convolution(512, 512, 7, 3)),
    ("Pointwise", Convolution(1024, 256, 14)),
    ("Pointwise", Convolution(64, 256, 56)),
    ("Pointwise", Convolution(16, 96, 112)),
    ("Pointwise", Convolution(144, 24, 56)),
    ("Pointwise with SiLU", Convolution(40, 240, 28, activation="silu")),
    ("32 groups", Convolution(128, 128, 56, 3, groups=32)),
    ("32 groups", Convolution(512, 512, 14, 3, groups=32)),
    ("Depthwise", Convolution(32, 32, 112, 3, groups=32)),
    ("Depthwise", Convolution(96, 96, 112, 3, 2, groups=96)),
    ("Depthwise", Convolution(144, 144, 56, 3, groups=144)),
    ("Depthwise", Convolution(960, 960, 7, 3, groups=960)),
    ("Depthwise", Convolution(672, 672, 14, 5, groups=672)),
    ("Transposed", Convolution(256, 128, 28, 2, 2, is_transposed=True)),
    ("Rotated linear", Linear(384, 384, 64)),
    ("Rotated linear", Linear(3072, 768, 197)),
    ("Rotated linear with GELU", Linear(768, 3072, 64, "gelu")),
]


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main() -> None:
    LIBRARY.load()
    torch.set_num_threads(1)
    peak = partial(OPS.multiply_at_peak, 100_000)
    peak_work = peak()
    print(f"Instruction set: {OPS.instruction_set()}\n")
    print("| Layer | Shape | µs | Multiply-adds per ns | Share of peak |\n|---|---|---|---|---|")
    for kind, layer in LAYERS:
        call, work = layer.work()
        peak_times, times = zip(*((seconds(peak), seconds(call)) for _ in range(ROUNDS)), strict=True)
        taken = statistics.median(times)
        share = work / taken / (peak_work / statistics.median(peak_times))
        print(f"| {kind} | {layer} | {1e6 * taken:.0f} | {work / taken / 1e9:.0f} | {share:.0%} |")


if __name__ == "__main__":
    main()
