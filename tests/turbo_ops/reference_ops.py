"""A reference implementation of each quantized op, in doubles, where the integer sums are exact.

Each function has the name and arguments of its op. If the op's output is quantized, it returns an ``Unrounded``.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from jitquant.passes.ops import winograd

ACTIVATIONS = {
    "none": lambda x, alpha, beta: x,
    "relu": lambda x, alpha, beta: x.relu(),
    "clamp": lambda x, alpha, beta: x.clamp(alpha, beta),
    "leaky_relu": lambda x, alpha, beta: F.leaky_relu(x, alpha),
    "elu": lambda x, alpha, beta: F.elu(x, alpha),
    "sigmoid": lambda x, alpha, beta: x.sigmoid(),
    "hardsigmoid": lambda x, alpha, beta: F.hardsigmoid(x),
    "hardswish": lambda x, alpha, beta: F.hardswish(x),
    "silu": lambda x, alpha, beta: F.silu(x),
    "tanh": lambda x, alpha, beta: x.tanh(),
    "gelu": lambda x, alpha, beta: F.gelu(x),
    "gelu_tanh": lambda x, alpha, beta: F.gelu(x, approximate="tanh"),
}


class Unrounded(NamedTuple):
    """A quantized output before rounding, so that a test can tell a rounding tie from a fault."""

    scaled: torch.Tensor
    zero_point: int

    def rounded(self):
        return (self.scaled + self.zero_point).round().clamp(0, 255).to(torch.uint8)


class Int8Weights(NamedTuple):
    """The arguments of ``pack``."""

    quantized: torch.Tensor
    scale: torch.Tensor
    bias: torch.Tensor
    groups: int = 1

    def dequantized(self):
        return self.quantized.double() * self.scale.double().view(-1, *[1] * (self.quantized.dim() - 1))


class WinogradWeights(NamedTuple):
    """A 3x3 layer's plain weights, which are transformed before they are packed."""

    quantized: torch.Tensor
    scale: torch.Tensor
    bias: torch.Tensor


class Int4Weights(NamedTuple):
    """The arguments of ``pack_4bit``."""

    quantized: torch.Tensor
    scale: torch.Tensor
    zero_point: torch.Tensor
    bias: torch.Tensor
    features: int

    def dequantized(self):
        quantized = torch.stack([self.quantized % 16, self.quantized // 16], -1).flatten(1)[
            :, : self.features
        ]
        group = torch.arange(self.features) // 32
        return self.scale.double()[:, group] * (quantized.double() - self.zero_point.double()[:, group])


def dequantize(x, scale, zero_point):
    return (x.double() - zero_point) * scale if x.dtype == torch.uint8 else x.double()


def quantize(x, scale, zero_point):
    return x.double() if scale is None else Unrounded(x.double() / scale, zero_point)


def _epilogue(x, activation, alpha, beta, scale, zero_point, *residual):
    """``residual`` is a tensor, its scale and zero point, and whether it is added after the activation."""
    act = ACTIVATIONS[activation]
    if not residual or residual[0] is None:
        return quantize(act(x, alpha, beta), scale, zero_point)
    other, is_last = dequantize(*residual[:3]), residual[3]
    return quantize(
        act(x, alpha, beta) + other if is_last else act(x + other, alpha, beta), scale, zero_point
    )


def activate(*arguments):
    return _epilogue(dequantize(*arguments[:3]), *arguments[3:])


def add(*arguments):
    return _epilogue(dequantize(*arguments[:3]) + dequantize(*arguments[3:6]), *arguments[6:])


def multiply(*arguments):
    return _epilogue(dequantize(*arguments[:3]) * dequantize(*arguments[3:6]), *arguments[6:])


def affine(x, x_scale, x_zero_point, gain, bias, *post_ops):
    return _epilogue(dequantize(x, x_scale, x_zero_point) * gain.double() + bias.double(), *post_ops)


def shuffle_channels(x):
    return x.transpose(1, 2)


def cat(parts, scales, zero_points, dim, scale, zero_point):
    return quantize(torch.cat(list(map(dequantize, parts, scales, zero_points)), dim), scale, zero_point)


def _of_axes(name, setting):
    return getattr(F, f"{name}{len(setting)}d")


def float_max_pool(x, size, *window):
    return _of_axes("max_pool", size)(x.double().contiguous(), size, *window)


def max_pool(*arguments):
    return float_max_pool(*arguments).clamp(min=0).to(torch.uint8)


def avg_pool(x, x_scale, x_zero_point, size, stride, padding, ceil_mode, count_include_pad, divisor, *out):
    floats, rest = dequantize(x, x_scale, x_zero_point), (ceil_mode, count_include_pad, divisor)
    if len(size) > 1:
        return quantize(_of_axes("avg_pool", size)(floats, size, stride, padding, *rest), *out)
    rows = F.avg_pool2d(floats.unsqueeze(-2), [1, *size], [1, *stride], [0, *padding], *rest)
    return quantize(rows.squeeze(-2), *out)


def adaptive_avg_pool(x, x_scale, x_zero_point, size, *out):
    pool = _of_axes("adaptive_avg_pool", size)
    return quantize(pool(dequantize(x, x_scale, x_zero_point), size), *out)


def resize(x, x_scale, x_zero_point, size, factors, mode, align_corners, *out):
    # Torch computes input coordinates in the tensor's dtype, and the kernel must match a float32 model.
    floats = dequantize(x, x_scale, x_zero_point).float().contiguous()
    if mode == "nearest":
        return quantize(F.interpolate(floats, size, factors), *out)
    mode = ["linear", "bilinear", "trilinear"][x.dim() - 3]
    return quantize(F.interpolate(floats, size, factors, mode, align_corners), *out)


def linear(x, x_scale, x_zero_point, weights, *post_ops):
    floats = dequantize(x, x_scale, x_zero_point)
    return _epilogue(F.linear(floats, weights.dequantized(), weights.bias.double()), *post_ops)


def convolution(x, x_scale, x_zero_point, weights, stride, padding, dilation, output_padding, *post_ops):
    floats, weight, bias = dequantize(x, x_scale, x_zero_point), weights.dequantized(), weights.bias.double()
    if output_padding is None:
        convolve = _of_axes("conv", stride)
        return _epilogue(convolve(floats, weight, bias, stride, padding, dilation, weights.groups), *post_ops)
    weight = weight.unflatten(0, (weights.groups, -1)).transpose(1, 2).flatten(0, 1)
    convolve = _of_axes("conv_transpose", stride)
    return _epilogue(
        convolve(floats, weight, bias, stride, padding, output_padding, weights.groups, dilation), *post_ops
    )


def preactivated_convolution(parts, x_scale, x_zero_point, gain, bias, low, high, scale, zero_point, *layer):
    x, ones = dequantize(torch.cat(parts, 1), x_scale, x_zero_point), [1] * (parts[0].dim() - 2)
    activated = (x * gain.view(-1, *ones) + bias.view(-1, *ones)).clamp(low, high)
    window = ones, [0] * len(ones), ones, None
    quantized = quantize(activated, scale, zero_point).rounded()
    return convolution(quantized, scale, zero_point, layer[0], *window, *layer[1:])


def winograd_convolution(x, x_scale, x_zero_point, weights, padding, *post_ops):
    weight = winograd.dequantized(weights.quantized, weights.scale).double()
    floats = dequantize(x, x_scale, x_zero_point)
    return _epilogue(winograd.convolve(floats, x_scale, weight, weights.bias.double(), padding), *post_ops)


def convolution_chain(tensors, dim, scales, zero_points, windows, names, alphas, betas, *result):
    parts, packs = tensors[: -len(alphas)], tensors[-len(alphas) :]
    inputs = list(zip(scales, zero_points, strict=True))[len(parts) :]
    x = cat(parts, scales, zero_points, dim, *inputs[0])
    for index, activation in enumerate(zip(names.split(), alphas, betas, strict=True)):
        window = [windows[9 * index + first :][:2] for first in (3, 5, 7)]
        x = convolution(
            x.rounded(),
            *inputs[index],
            packs[index],
            *window,
            None,
            *activation,
            *[*inputs, result][index + 1],
        )
    return x


def global_average(x, axes):
    return x.double().mean(list(range(-axes, 0)), keepdim=True)


def group_norm(x, groups, weight, bias, eps, *post_ops):
    weight, bias = (each if each is None else each.double() for each in (weight, bias))
    return _epilogue(F.group_norm(x.double(), groups or x.size(1), weight, bias, eps), *post_ops)


def float_depthwise(x, x_scale, x_zero_point, weight, bias, stride, padding, dilation, *post_ops):
    *post_ops, with_mean = post_ops
    convolve, filters = F.conv1d if len(stride) == 1 else F.conv2d, weight.movedim(-1, 0)[:, None].double()
    floats = dequantize(x, x_scale, x_zero_point)
    y = _epilogue(convolve(floats, filters, bias.double(), stride, padding, dilation, len(bias)), *post_ops)
    return y, y.mean(list(range(-len(stride), 0)), keepdim=True) if with_mean else None


def expand_depthwise(x, x_scale, x_zero_point, weights, activation, alpha, beta, *depthwise):
    ones = [1] * len(depthwise[2])
    window = ones, [0] * len(ones), ones, None
    wide = convolution(x, x_scale, x_zero_point, weights, *window, activation, alpha, beta, None, 0)
    return float_depthwise(wide, 1.0, 0, *depthwise)


def rotation(features):
    """The Hadamard rotation, in blocks of 64 while they fit and then of smaller powers of two."""
    sizes = [64] * (features // 64) + [size for size in (32, 16, 8, 4, 2, 1) if features % 64 & size]
    blocks = []
    for size in sizes:
        signs = [[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
        blocks.append(torch.tensor(signs, dtype=torch.float64) / math.sqrt(size))
    return torch.block_diag(*blocks)


def scaled_rows(x, factors, rotated):
    """Each transformed row divided by its dynamic scale, before rounding, and that scale."""
    rows = x.double() if factors is None else x.double() * factors.double()
    if rotated:
        rows = rows @ rotation(x.size(-1))
    scale = rows.abs().amax(-1, keepdim=True) / 127
    return torch.where(scale > 0, rows / scale, 0), scale


def dynamic_linear(x, weights, factors, rotated, activation, alpha, beta, gated=False, residual=None):
    scaled, scale = scaled_rows(x, factors, rotated)
    result = F.linear(scaled.round() * scale, weights.dequantized(), weights.bias.double())
    if gated:
        result, gate = result.chunk(2, -1)
        result = ACTIVATIONS[activation](result, alpha, beta) * gate
    else:
        result = ACTIVATIONS[activation](result, alpha, beta)
    return result if residual is None else result + residual.double()


def embedding(indices, weights, factors, rotated):
    rows = weights.dequantized()[indices.long()]
    if rotated:
        rows = rows @ rotation(rows.size(-1))
    return rows if factors is None else rows * factors.double()
