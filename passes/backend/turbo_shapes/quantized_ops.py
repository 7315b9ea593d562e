"""The shape functions of the ops that always give a result.

They do not check their arguments, as the kernels do. ``weight_sizes`` is None for the plain overload of a
layer, and the sizes that depend on the pack are then unknown.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .meta import Meta, Size, channels_last, contiguous, elementwise, in_order_of, is_known, largest

Sizes = Sequence[Size]

_WINOGRAD_PRODUCTS = 17


def _dtype(scale: float | None) -> torch.dtype:
    return torch.float32 if scale is None else torch.uint8


def _arithmetic(*operands: str) -> Callable[..., Meta]:
    return lambda scale, **arguments: elementwise([arguments[name] for name in operands], _dtype(scale))


def dequantize(x: Tensor, **_: Any) -> Meta:
    return elementwise([x], torch.float32)


def cat(parts: list[Tensor], dim: int, **_: Any) -> Meta:
    parts = [x for x in parts if not (x.dim() == 1 and is_known(x.size(0) == 0))] or parts
    shape = list(parts[0].shape)
    shape[dim] = sum(x.size(dim) for x in parts)
    return in_order_of(largest(parts).stride(), shape, torch.uint8)


def shuffle_channels(x: Tensor) -> Meta:
    batch, groups, channels, height, width = x.shape
    return Meta([batch, channels, groups, height, width], torch.uint8, [0, 3, 4, 1, 2])


def _with_residual(y: Meta, residual: Tensor | None) -> Meta:
    if residual is None:
        return y
    total = elementwise([y, residual], y.dtype)
    is_larger = largest([y, total]) is total or len(total.shape) > len(y.shape)
    return total if is_larger else Meta(total.shape, y.dtype, y.dim_order)


def linear(
    x: Tensor,
    residual: Tensor | None,
    scale: float | None = None,
    gated: bool = False,
    weight_sizes: Sizes | None = None,
    **_: Any,
) -> Meta:
    outputs = weight_sizes[0] // (2 if gated else 1) if weight_sizes else None
    return _with_residual(contiguous([*x.shape[:-1], outputs], _dtype(scale)), residual)


def linear_block(x: Tensor, residual: Tensor | None, weight_sizes: Sizes | None = None, **_: Any) -> Meta:
    return linear(x, residual, weight_sizes=weight_sizes)


def embedding(indices: Tensor, weight_sizes: Sizes | None = None, **_: Any) -> Meta:
    return contiguous([*indices.shape, weight_sizes[1] if weight_sizes else None])


def recurrent(gates: Tensor, hidden: Tensor, cell: Tensor | None, **_: Any) -> tuple[Meta, Meta, Meta | None]:
    state = contiguous([gates.size(1), hidden.size(1)])
    return contiguous([gates.size(0), *state.shape]), state, None if cell is None else state


def _window_count(
    length: Size, taps: Size, stride: Size, padding: Size, dilation: Size, ceil: bool = False
) -> Size:
    room = 2 * padding - (taps - 1) * dilation - 1
    if ceil:
        # The last window may reach past the padding, but does not start in it.
        room = torch.sym_min(room + stride, padding) - 1
    return (length + room) // stride + 1


def _transposed_length(length: Size, taps: int, stride: int, padding: int, dilation: int, extra: int) -> Size:
    return (length - 1) * stride - 2 * padding + (taps - 1) * dilation + 1 + extra


def convolution(
    x: Tensor,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    scale: float | None,
    residual: Tensor | None,
    output_padding: Sizes | None = None,
    gate: Tensor | None = None,
    weight_sizes: Sizes | None = None,
    **_: Any,
) -> Meta:
    axes = len(stride)
    shape = x.shape if gate is None else elementwise([x, gate], x.dtype).shape
    sizes = [None] * (axes + 1)
    if weight_sizes:
        outputs, _inputs, *taps = weight_sizes
        window = shape[-axes:], taps, stride, padding, dilation
        if output_padding is None:
            sizes = [outputs, *map(_window_count, *window)]
        else:
            sizes = [outputs, *map(_transposed_length, *window, output_padding)]
    return _with_residual(channels_last([*shape[: -axes - 1], *sizes], _dtype(scale), axes), residual)


def convolution_with_mean(stride: Sizes, **arguments: Any) -> tuple[Meta, Meta]:
    y, axes = convolution(stride=stride, **arguments), len(stride)
    return y, channels_last([*y.shape[:-axes], *[1] * axes], torch.float32, axes)


def preactivated_convolution(parts: list[Tensor], **arguments: Any) -> Meta:
    ones = [1] * (parts[0].dim() - 2)
    return convolution(parts[0], ones, [0] * len(ones), ones, **arguments)


def winograd_convolution(weight_sizes: Sizes | None = None, **arguments: Any) -> Meta:
    sizes = weight_sizes and [weight_sizes[0] // _WINOGRAD_PRODUCTS, weight_sizes[1], 3, 3]
    return convolution(stride=[1, 1], dilation=[1, 1], weight_sizes=sizes, **arguments)


def convolution_chain(
    tensors: list[Tensor], dim: int, windows: Sizes, scale: float | None, residual: Tensor | None, **_: Any
) -> Meta:
    *batch, _channels, height, width = cat(tensors[: -(len(windows) // 9)], dim).shape
    for first in range(0, len(windows), 9):
        outputs, *pairs = windows[first : first + 9]
        height, width = _window_count(height, *pairs[0::2]), _window_count(width, *pairs[1::2])
    return _with_residual(channels_last([*batch, outputs, height, width], _dtype(scale), 2), residual)


def depthwise(weight: Tensor, with_mean: bool, **arguments: Any) -> tuple[Meta, Meta | None]:
    *taps, channels = weight.shape
    arguments.update(weight_sizes=[channels, 1, *taps], residual=None)
    y, mean = convolution_with_mean(**arguments)
    return y, mean if with_mean else None


def _resized(x: Tensor, lengths: Sizes, dtype: torch.dtype) -> Meta:
    return channels_last([*x.shape[: -len(lengths)], *lengths], dtype, len(lengths))


def pool(
    x: Tensor,
    size: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    dilation: Sizes | None = None,
    scale: float | None = 1.0,
    **_: Any,
) -> Meta:
    """Only a max pool has a ``dilation``. It has no ``scale``, as it keeps its input's."""
    axes = len(size)
    window = x.shape[-axes:], size, stride, padding, dilation or [1] * axes, [ceil_mode] * axes
    return _resized(x, list(map(_window_count, *window)), _dtype(scale))


def _scaled(length: Size, factor: float) -> Size:
    return length * int(factor) if factor.is_integer() else torch.sym_int(length * factor)


def resize(
    x: Tensor, size: Sizes | None, scale: float | None, factors: Sequence[float] | None = None, **_: Any
) -> Meta:
    return _resized(x, size or list(map(_scaled, x.shape[2:], factors or ())), _dtype(scale))


def global_average(x: Tensor, axes: int, **_: Any) -> Meta:
    return _resized(x, [1] * axes, torch.float32)


def group_norm(x: Tensor, scale: float | None, **_: Any) -> Meta:
    return channels_last(x.shape, _dtype(scale), x.dim() - 2)


def pack(**_: Any) -> Meta:
    return contiguous([None], torch.uint8)


SHAPE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "quantize": _arithmetic("x"),
    "dequantize": dequantize,
    "activate": _arithmetic("x"),
    "add": _arithmetic("x", "other"),
    "multiply": _arithmetic("x", "other"),
    "affine": _arithmetic("x", "gain", "bias"),
    "cat": cat,
    "shuffle_channels": shuffle_channels,
    "linear": linear,
    "dynamic_linear": linear,
    "linear_block": linear_block,
    "embedding": embedding,
    "recurrent": recurrent,
    "convolution": convolution,
    "convolution_with_mean": convolution_with_mean,
    "per_sample_convolution": convolution,
    "preactivated_convolution": preactivated_convolution,
    "winograd_convolution": winograd_convolution,
    "convolution_chain": convolution_chain,
    "float_depthwise": depthwise,
    "expand_depthwise": depthwise,
    "max_pool": pool,
    "float_max_pool": lambda **arguments: pool(scale=None, **arguments),
    "avg_pool": pool,
    "adaptive_avg_pool": resize,
    "resize": resize,
    "global_average": global_average,
    "group_norm": group_norm,
    "pack": pack,
    "pack_4bit": pack,
}
