"""Dynamic quantization of a convolution's input, with a range for each sample.

A sample becomes ``scale * (q - zero_point)``. Its range includes zero, and its zero point is an integer,
so that padding stays exact. The range spans 254 of the 255 intervals, which leaves room to round the
zero point up, and so no value needs clamping. A sample with inf or NaN gives NaN throughout.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..ir import Builder, Value, types
from ..quant.qparams import QMAX

INTERVALS = float(QMAX - 1)
LEAST_SCALE = 1e-30


def choose_qparams(build: Builder, x: Value, spatial_axes: int) -> list[Value]:
    """Each sample's scale and zero point, as float tensors that broadcast against ``x``."""
    both = build.inline(_grids, x, list(range(-1 - spatial_axes, 0)), INTERVALS, LEAST_SCALE)
    return build.node("prim::TupleUnpack", [both], [types.TENSOR] * 2).outputs


def _grids(x: Tensor, axes: list[int], steps: float, least_step: float) -> tuple[Tensor, Tensor]:
    below = x.amin(axes, keepdim=True).clamp_max(0.0) / -steps
    step = (x.amax(axes, keepdim=True).clamp_min(0.0) / steps + below).clamp_min(least_step)
    return step, (below / step * steps).ceil()


def one_by_one(build: Builder, batches: Sequence[Value], compute: Callable[..., Value]) -> Value:
    """The results of ``compute(build, *samples)`` on each sample of the batches, joined."""
    parts = [build.op("aten::split.Tensor", batch, 1) for batch in batches]
    results = build.node("prim::ListConstruct", [], [types.list_of(types.TENSOR)]).output

    def body(build: Builder, index: Value, carried: list[Value]) -> list[Value]:
        build.inline(_append, results, compute(build, *(build.inline(_item, each, index) for each in parts)))
        return carried

    build.repeat(build.inline(_count, parts[0]), [], body)
    return build.inline(_joined, results)


def _count(parts: list[Tensor]) -> int:
    return len(parts)


def _item(parts: list[Tensor], index: int) -> Tensor:
    return parts[index]


def _append(results: list[Tensor], result: Tensor) -> None:
    results.append(result)


def _joined(results: list[Tensor]) -> Tensor:
    return results[0] if len(results) == 1 else torch.cat(results)


def round_trip(build: Builder, x: Value, spatial_axes: int, in_float: bool) -> Value:
    """What the reference graph feeds to the float op. ``in_float`` does without quantized dtypes."""
    x = build.op("aten::detach", x)
    scale, zero_point = choose_qparams(build, x, spatial_axes)
    return build.inline(_rounded_in_float if in_float else _rounded, x, scale, zero_point)


def _rounded(x: Tensor, step: Tensor, zero_point: Tensor) -> Tensor:
    levels = torch.quantize_per_tensor(x / step + zero_point, 1.0, 0, torch.quint8)
    return (levels.dequantize() - zero_point) * step


def _rounded_in_float(x: Tensor, step: Tensor, zero_point: Tensor) -> Tensor:
    return ((x / step + zero_point).round() - zero_point) * step
