"""What each op of the kernel library means, in doubles. Sums of levels times weights are exact in those.

A function has the name and arguments of its op. Where the op rounds to levels, it gives a ``Rounded``.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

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


class Rounded(NamedTuple):
    """Levels, by what they are before rounding, so that a test can tell a tie from a fault."""

    steps: torch.Tensor
    zero_point: int

    def levels(self):
        return (self.steps + self.zero_point).round().clamp(0, 255).to(torch.uint8)


class Weights(NamedTuple):
    """The arguments of ``pack``."""

    levels: torch.Tensor
    scale: torch.Tensor
    bias: torch.Tensor
    groups: int = 1

    def real(self):
        return self.levels.double() * self.scale.double().view(-1, *[1] * (self.levels.dim() - 1))


class NarrowWeights(NamedTuple):
    """The arguments of ``pack_4bit``."""

    levels: torch.Tensor
    scale: torch.Tensor
    zero_point: torch.Tensor
    bias: torch.Tensor
    features: int

    def real(self):
        levels = torch.stack([self.levels % 16, self.levels // 16], -1).flatten(1)[:, : self.features]
        group = torch.arange(self.features) // 32
        return self.scale.double()[:, group] * (levels.double() - self.zero_point.double()[:, group])


def dequantize(x, scale, zero_point):
    return (x.double() - zero_point) * scale if x.dtype == torch.uint8 else x.double()


def quantize(x, scale, zero_point):
    return x.double() if scale is None else Rounded(x.double() / scale, zero_point)


def _finish(x, activation, alpha, beta, scale, zero_point, *residual):
    """``residual`` is an operand, and then whether it is added last."""
    act = ACTIVATIONS[activation]
    if not residual or residual[0] is None:
        return quantize(act(x, alpha, beta), scale, zero_point)
    other, is_last = dequantize(*residual[:3]), residual[3]
    return quantize(
        act(x, alpha, beta) + other if is_last else act(x + other, alpha, beta), scale, zero_point
    )


def activate(*arguments):
    return _finish(dequantize(*arguments[:3]), *arguments[3:])


def add(*arguments):
    return _finish(dequantize(*arguments[:3]) + dequantize(*arguments[3:6]), *arguments[6:])


def multiply(*arguments):
    return _finish(dequantize(*arguments[:3]) * dequantize(*arguments[3:6]), *arguments[6:])


def affine(x, x_scale, x_zero_point, gain, bias, *finish):
    return _finish(dequantize(x, x_scale, x_zero_point) * gain.double() + bias.double(), *finish)


def lookup(x, table):
    return table[x.long()]


def shuffle_channels(x):
    return x.transpose(1, 2)


def cat(parts, scales, zero_points, dim, scale, zero_point):
    return quantize(torch.cat(list(map(dequantize, parts, scales, zero_points)), dim), scale, zero_point)


def max_pool(x, size, stride, padding, dilation, ceil_mode):
    pool = F.max_pool1d if len(size) == 1 else F.max_pool2d
    return pool(x.double(), size, stride, padding, dilation, ceil_mode).clamp(min=0).to(torch.uint8)


def avg_pool(x, x_scale, x_zero_point, size, stride, padding, ceil_mode, count_include_pad, divisor, *out):
    real, rest = dequantize(x, x_scale, x_zero_point), (ceil_mode, count_include_pad, divisor)
    if len(size) == 2:
        return quantize(F.avg_pool2d(real, size, stride, padding, *rest), *out)
    rows = F.avg_pool2d(real.unsqueeze(-2), [1, *size], [1, *stride], [0, *padding], *rest)
    return quantize(rows.squeeze(-2), *out)


def adaptive_avg_pool(x, x_scale, x_zero_point, size, *out):
    pool = F.adaptive_avg_pool1d if len(size) == 1 else F.adaptive_avg_pool2d
    return quantize(pool(dequantize(x, x_scale, x_zero_point), size), *out)


def resize(x, x_scale, x_zero_point, size, factors, mode, align_corners, *out):
    # Torch finds source positions in the tensor's own dtype, and the float model's is what counts.
    real = dequantize(x, x_scale, x_zero_point).float().contiguous()
    if mode == "nearest":
        return quantize(F.interpolate(real, size, factors), *out)
    mode = "linear" if x.dim() == 3 else "bilinear"
    return quantize(F.interpolate(real, size, factors, mode, align_corners), *out)


def linear(x, x_scale, x_zero_point, weights, *finish):
    real = dequantize(x, x_scale, x_zero_point)
    return _finish(F.linear(real, weights.real(), weights.bias.double()), *finish)


def convolution(x, x_scale, x_zero_point, weights, stride, padding, dilation, output_padding, *finish):
    real, weight, bias = dequantize(x, x_scale, x_zero_point), weights.real(), weights.bias.double()
    if output_padding is None:
        convolve = F.conv1d if len(stride) == 1 else F.conv2d
        return _finish(convolve(real, weight, bias, stride, padding, dilation, weights.groups), *finish)
    weight = weight.unflatten(0, (weights.groups, -1)).transpose(1, 2).flatten(0, 1)
    convolve = F.conv_transpose1d if len(stride) == 1 else F.conv_transpose2d
    return _finish(
        convolve(real, weight, bias, stride, padding, output_padding, weights.groups, dilation), *finish
    )


def rotation(features):
    """Sylvester's blocks of 64 while they fit, and then of falling powers of two."""
    sizes = [64] * (features // 64) + [size for size in (32, 16, 8, 4, 2, 1) if features % 64 & size]
    blocks = []
    for size in sizes:
        signs = [[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
        blocks.append(torch.tensor(signs, dtype=torch.float64) / math.sqrt(size))
    return torch.block_diag(*blocks)


def row_steps(x, factors, rotated):
    """Each row in units of its own step, before rounding, and that step."""
    rows = x.double() if factors is None else x.double() * factors.double()
    if rotated:
        rows = rows @ rotation(x.size(-1))
    step = rows.abs().amax(-1, keepdim=True) / 127
    return torch.where(step > 0, rows / step, 0), step


def dynamic_linear(x, weights, factors, rotated, activation, alpha, beta, gated=False, residual=None):
    steps, step = row_steps(x, factors, rotated)
    result = F.linear(steps.round() * step, weights.real(), weights.bias.double())
    if gated:
        result, gate = result.chunk(2, -1)
        result = ACTIVATIONS[activation](result, alpha, beta) * gate
    else:
        result = ACTIVATIONS[activation](result, alpha, beta)
    return result if residual is None else result + residual.double()


def embedding(indices, weights, factors, rotated):
    rows = weights.real()[indices.long()]
    if rotated:
        rows = rows @ rotation(rows.size(-1))
    return rows if factors is None else rows * factors.double()
