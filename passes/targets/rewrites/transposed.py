"""Rewrites a transposed convolution as an ordinary one, since torch's 8-bit kernels for it are
wrong for common shapes.

With stride s, output position s*m + r receives only the taps r, r + s, r + 2s, ...:

    y[s*m + r] = sum over j of x[m - j] * w[r + s*j]

That is one ordinary convolution for each phase r. They run as one with s times the channels, and
a shuffle then interleaves the phases. Padding crops the result.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F

from ...analysis import effects
from ...backend import input_checks
from ...ir import Builder, Node, Role, Value
from ...ops import channel_axes, geometry, kinds, table
from ...program import Program
from ...quant.precision import Precision, Scheme
from ...quant.request import Request
from ...reasons import NO_REASON


def rewrite_transposed_convolutions(
    program: Program, keep: Callable[[Node, Request], bool] | None = None
) -> bool:
    """Turn static transposed convolutions into ordinary ones, unless ``keep`` finds their kernel right."""
    changed = False
    for node in program.walk():
        request, op_def = program.requests.get(node.name), table.lookup(node)
        if node.kind not in kinds.TRANSPOSED_CONVOLUTIONS or op_def is None or op_def.refusal(node):
            continue
        shapes = program.statistics.shapes.get(node.name)
        if shapes and request and request.scheme is Scheme.STATIC and not (keep and keep(node, request)):
            _rewrite(node, program, request)
            changed = True
    return changed


def _rewrite(node: Node, program: Program, request: Request) -> None:
    axes = geometry.spatial_axes(node)
    stride, padding, extra, dilation = (
        geometry.per_axis(node, name) for name in ("stride", "padding", "output_padding", "dilation")
    )
    dense = _dilated(channel_axes.by_output_channel(node), dilation)
    channels, sizes = len(dense), dense.shape[2:]
    # Output padding may reach past the last tap; zero taps make room for it.
    taps = [
        math.ceil((size + max(e - p, 0)) / s)
        for size, s, p, e in zip(sizes, stride, padding, extra, strict=True)
    ]
    bias = node.const("bias")
    bias = None if bias is None else bias.detach().repeat_interleave(math.prod(stride))

    build = Builder(node)
    # Cropping could leave nothing of a small input's result, where the float op raises.
    least = [
        math.ceil((2 * p - size - e + 1) / s) + 1
        for size, s, p, e in zip(sizes, stride, padding, extra, strict=True)
    ]
    input_checks.require_sizes(build, node.inputs[0], [length if length > 1 else 0 for length in least])
    settings = [1] * axes, [count - 1 for count in taps], [1] * axes, node.const("groups")
    conv = build.invoke(f"aten::conv{axes}d", node.inputs[0], _by_phase(dense, stride, taps), bias, *settings)
    conv.inherit(node)
    y, replaced = conv.output, node
    # A ReLU commutes with the shuffle, and can be fused if it comes first.
    users = effects.data_users(node.output)
    if [user.kind for user in users] == ["aten::relu"] and users[0].block is node.block:
        replaced = users[0]
        y = build.op("aten::relu", y)
        y.node.inherit(replaced)
    start = y.node
    y = _interleave(build, y, channels, stride)
    for axis, (size, s, p, e, count) in enumerate(zip(sizes, stride, padding, extra, taps, strict=True)):
        surplus = s * count - size + p - e
        if p or surplus:
            y = build.op("aten::slice.Tensor", y, axis - axes, p, -surplus or None)
    while (start := start.next) is not node:
        if start.outputs[0].is_tensor:
            start.name = f"{node.name}/{len(program.requests)}"
            start.role, start.serves = Role.SHUFFLE, node.name
            program.requests[start.name] = replace(
                request, precision=Precision.STATIC, float_output=NO_REASON
            )
    if replaced is not node:
        replaced.replace_with(y)
    node.replace_with(y)


def _dilated(weight: torch.Tensor, dilation: list[int]) -> torch.Tensor:
    sizes = [step * (size - 1) + 1 for size, step in zip(weight.shape[2:], dilation, strict=True)]
    dense = weight.new_zeros(*weight.shape[:2], *sizes)
    dense[tuple(slice(None, None, step) for step in [1, 1, *dilation])] = weight
    return dense


def _by_phase(weight: torch.Tensor, stride: list[int], taps: list[int]) -> torch.Tensor:
    """(outputs, inputs, *kernel) as (outputs * phases, inputs, *taps), with the taps reversed."""
    axes = len(stride)
    missing = [s * count - size for s, count, size in zip(stride, taps, weight.shape[2:], strict=True)]
    padded = F.pad(weight, [side for amount in reversed(missing) for side in (0, amount)])
    split = padded.reshape(*weight.shape[:2], *(n for pair in zip(taps, stride, strict=True) for n in pair))
    phases, offsets = range(3, 2 + 2 * axes, 2), range(2, 2 + 2 * axes, 2)
    grouped = split.permute(0, *phases, 1, *offsets).reshape(-1, weight.shape[1], *taps)
    return grouped.flip(list(range(2, 2 + axes))).contiguous()


def _interleave(build: Builder, y: Value, channels: int, stride: list[int]) -> Value:
    """(..., channels * phases, *sizes) as (..., channels, *(sizes * stride)), batched or not."""
    axes = len(stride)
    if math.prod(stride) == 1:
        return y
    y = build.op("aten::unflatten.int", y, -axes - 1, [channels, *stride])
    sources = [index - 2 * axes for index in range(axes)]
    y = build.op("aten::movedim.intlist", y, sources, [2 * index + 1 - 2 * axes for index in range(axes)])
    for axis in range(axes):
        first = 2 * (axis - axes)
        y = build.op("aten::flatten.using_ints", y, first, first + 1)
    return y
