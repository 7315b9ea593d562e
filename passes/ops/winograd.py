"""Defines a 3x3 convolution by Winograd's F(2x2, 3x3), with both operands rounded to 8 bits again.

Each 4x4 tile of the input and each filter is transformed to 16 positions. A position's inputs get a scale for
each tile, and its weights one for each output channel. One position sums four neighbouring pixels, and so
carries most of the signal. Its weights stay exact.

In the reference graph such a layer is an ``aten::conv2d`` with a mark, until the graph becomes a module.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..ir import Builder, Node
from . import geometry

_MARK = "winograd"
# The library's kWinograd8InputStep and kMaxNTile.
_INPUT_STEP, OUTPUT_STEP = 32, 64


def suits(conv: Node) -> bool:
    """Whether a convolution with constant settings has a shape that the algorithm takes."""
    if conv.kind != "aten::conv2d" or geometry.groups(conv) != 1:
        return False
    outputs, inputs = conv.const("weight").shape[:2]
    is_plain = all((x.size, x.stride, x.dilation) == (3, 1, 1) for x in geometry.windows(conv))
    return is_plain and outputs % OUTPUT_STEP == 0 and inputs % _INPUT_STEP == 0


def mark(conv: Node, x_scale: float, levels: Tensor, scale: Tensor) -> None:
    conv.attrs[_MARK] = x_scale, levels, scale


def is_marked(node: Node) -> bool:
    return _MARK in node.attrs


def spell_out(nodes: Iterable[Node]) -> None:
    """Replace each marked convolution by float ops."""
    for conv in filter(is_marked, nodes):
        x_scale, levels, scale = conv.attrs[_MARK]
        layer = dequantized(levels, scale), conv.arg("bias"), geometry.per_axis(conv, "padding")
        conv.replace_with(Builder(conv).inline(convolve, conv.inputs[0], x_scale, *layer))


def transformed(levels: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """The int8 weights of 17 products, as (product, output, input), and their scales.

    The last product is the remainder of the position that stays exact. No pair of weights can saturate,
    unless one of ``levels`` does.
    """
    rows = _spread(list(levels.permute(2, 3, 0, 1).to(torch.int16).contiguous().unbind()))
    weights: list[Tensor] = []
    steps: list[Tensor] = []
    remainder, ones = rows[0][0], torch.ones(levels.size(0), dtype=torch.float32)
    for row in range(4):
        for column, taps in enumerate(_spread(list(rows[row].unbind()))):
            sums, halvings = taps.float(), int(row in [1, 2]) + int(column in [1, 2])
            if row == 1 and column == 1:
                step = ones * 18
                remainder = sums - (sums / 18).round() * 18
            elif halvings > 0:
                pairs = sums[:, 0::2] + sums[:, 1::2]
                step = torch.maximum(sums.abs().amax(1), pairs.abs().amax(1)).clamp_min(127.0) / 127
            else:
                step = ones
            weights.append((sums / step[:, None]).round().to(torch.int8))
            steps.append(step * 0.5**halvings)
    return torch.stack(weights + [remainder.to(torch.int8)]), torch.stack(steps + [ones / 4]) * scale


def _spread(taps: list[Tensor]) -> list[Tensor]:
    """One axis of the weight transform, without its factors of a half."""
    outer = taps[0] + taps[2]
    return [taps[0], outer + taps[1], outer - taps[1], taps[2]]


def dequantized(levels: Tensor, scale: Tensor) -> Tensor:
    """The weights that each position has in effect, as (position, input, output)."""
    weights, scales = transformed(levels, scale.float())
    floats = weights * scales[:, :, None]
    floats[5] += floats[16]
    return floats[:16].transpose(1, 2)


def convolve(x: Tensor, x_scale: float, weight: Tensor, bias: Tensor | None, padding: list[int]) -> Tensor:
    """``x`` holds multiples of ``x_scale``, and ``weight`` comes from ``dequantized``."""
    height, width = x.size(-2) + 2 * padding[0] - 2, x.size(-1) + 2 * padding[1] - 2
    margins = [padding[1], padding[1] + width % 2, padding[0], padding[0] + height % 2]
    padded = torch.constant_pad_nd((x.detach() / x_scale).round(), margins)
    tiles = padded.movedim(-3, -1).unfold(-3, 4, 2).unfold(-3, 4, 2)
    inputs = _from_pixels(_from_pixels(tiles.movedim([-2, -1], [0, 1])).transpose(0, 1)).transpose(0, 1)
    # The kernel multiplies by a fixed-point number with 15 bits of fraction, and rounds ties up.
    fixed = torch.floor_divide(torch.full([], 127.0 * 2**15), inputs.abs().amax(-1, True).clamp_min(127.0))
    rounded = (inputs * fixed / 2**15 + 0.5).floor() * (x_scale * 2**15 / fixed)
    products = rounded.flatten(2, -2).flatten(0, 1).bmm(weight)
    products = products.view(list(inputs.shape[:-1]) + [weight.size(2)])
    y = _to_pixels(_to_pixels(products).transpose(0, 1)).movedim([1, 0], [-4, -2])
    y = y.flatten(-3, -2).flatten(-4, -3).narrow(-3, 0, height).narrow(-2, 0, width)
    return (y if bias is None else y + bias).movedim(-1, -3).contiguous()


def _from_pixels(x: Tensor) -> Tensor:
    return torch.stack([x[0] - x[2], x[1] + x[2], x[2] - x[1], x[1] - x[3]])


def _to_pixels(products: Tensor) -> Tensor:
    return torch.stack([products[0] + products[1] + products[2], products[1] - products[2] - products[3]])
