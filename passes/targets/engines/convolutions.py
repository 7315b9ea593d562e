"""Convolutions, in forms that avoid each engine's faults."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from ...analysis import features
from ...backend import input_checks
from ...backend.match import Match
from ...backend.target import Kernel
from ...ir import Builder, Node, Value
from ...ops import geometry
from ...quant.precision import Scheme
from ...quant.request import Request
from ...quant.weights import QuantizedWeight
from . import degenerate_shapes, stable_layout
from .layers import pack, private_to, relu_suffix
from .spatial import padded_with_zeros


def kernels(name: str, engines: frozenset[str]) -> dict[tuple[str, Scheme], Kernel]:
    # These forms cost little, and keep a model for one of x86's engines right under the other two.
    engines = engines if name == "qnnpack" else engines | {"fbgemm", "onednn"}
    traps = [degenerate_shapes.SKIPS_ROWS] if "onednn" in engines else []
    by_key = {
        ("conv", Scheme.STATIC): Kernel("quantized::conv{1,2,3}d", partial(_conv, name, engines), traps)
    }
    if name == "qnnpack":
        by_key["conv_transpose", Scheme.STATIC] = Kernel(
            "quantized::conv_transpose{1,2}d", partial(_transposed_conv, engines)
        )
    return by_key


def has_transposed_kernel(node: Node, request: Request) -> bool:
    """Whether qnnpack's kernel is right: up to two dimensions, and with one scale for the whole weight."""
    return (
        request.from_qconfig
        and not hasattr(request.weight, "ch_axis")
        and node.kind != "aten::conv_transpose3d"
    )


def is_wrong_on_x86(conv: Node) -> bool:
    """Whether the plain kernel is wrong under fbgemm or oneDNN, on inputs of some shape."""
    is_wrong_in_onednn = geometry.can_miss_input(conv) or geometry.has_channel_multiplier(conv)
    return is_wrong_in_onednn or degenerate_shapes.is_at_risk(conv) or _can_overrun(conv)


def _conv(name: str, engines: frozenset[str], match: Match) -> Value:
    node, build = match.node, match.build
    axes, windows = geometry.spatial_axes(node), geometry.windows(node)
    stride, padding, dilation = (geometry.per_axis(node, key) for key in ("stride", "padding", "dilation"))
    groups, margins, multiplier = geometry.groups(node), [0] * axes, 1
    if "onednn" in engines and geometry.can_miss_input(node):
        padding, margins = margins, padding
    if "onednn" in engines and geometry.has_channel_multiplier(node):
        multiplier = len(match.packer.tensor(match.weights[0], "as_qint8")) // groups
    settings = (stride, padding, dilation, groups * multiplier)
    may_reorder = name not in ("fbgemm", "qnnpack") and stable_layout.may_change_layout(node)
    if may_reorder and name == "x86":
        weight = match.weight(QuantizedWeight)
        moved = match.packer.once((weight, "for fbgemm"), lambda: stable_layout.with_a_zero_point(weight))
        may_reorder, match = False, replace(match, weights=[moved])
    # qnnpack runs a 3-d convolution, but can neither save nor load its packed weight.
    on_load = may_reorder or (axes == 3 and "qnnpack" in engines)
    op = f"quantized::conv{axes}d{relu_suffix(match)}{'.new' if axes > 1 else ''}"

    def prepacked(build: Builder, op: str, *arguments: object, on_load: bool = False) -> Value:
        owner = private_to(match, engines)
        return match.packer.pack(build, op, *arguments, private_to=owner, on_load=on_load)

    def linear(rows: Value, weight: Tensor, bias: Tensor | None) -> Value:
        packed = prepacked(build, "quantized::linear_prepack", weight, bias)
        return build.op(f"quantized::linear{relu_suffix(match)}", rows, packed, *match.output_args)

    def convolve(x: Value, build: Builder, weight: Tensor, bias: Tensor | None) -> Value:
        packed = prepacked(build, f"quantized::conv{axes}d_prepack", weight, bias, *settings, on_load=on_load)
        return build.op(op, x, packed, *match.output_args)

    def kernel(x: Value) -> Value:
        check_input(match, engines, x)
        if multiplier > 1:
            x = build.inline(with_channels_repeated, x, multiplier)
        if any(margins):
            x = _padded(build, x, [side for side in reversed(margins) for _ in range(2)])
        if "onednn" in engines:
            return degenerate_shapes.convolve_safely(build, node, x, padding, _padded, in_stable_layout)
        return in_stable_layout(x)

    def in_stable_layout(x: Value) -> Value:
        if may_reorder and stable_layout.is_pointwise(node):
            return stable_layout.as_linear(match, x, linear)
        if may_reorder:
            return stable_layout.by_shape(match, x, margins, partial(convolve, x))
        weight = match.packer.tensor(match.weights[0], "as_qint8")
        if "fbgemm" not in engines or any(margins) or not _can_overrun(node):
            return convolve(x, build, weight, match.bias)
        # Zeros beyond the end change none of the results that the volume itself has.
        grown = build.inline(_grown_to, x, [window.span for window in windows])
        return build.inline(_cropped, convolve(grown, build, weight, match.bias), x, stride)

    return match.batched(axes + 2, kernel)


def _padded(build: Builder, x: Value, sides: list[int]) -> Value:
    return build.inline(padded_with_zeros, x, sides)


def check_input(match: Match, engines: frozenset[str], x: Value) -> None:
    """Refuse the batches that a float convolution refuses and one of these engines does not."""
    is_proved = _check_channels(match, engines, x)
    least = []
    for window in geometry.windows(match.node):
        can_be_short = window.least_input > 1 or not is_proved
        # fbgemm and qnnpack refuse a result of no size, but with a stride they round its size up.
        is_refused = "onednn" not in engines and window.stride == 1 and window.span > 2 * window.padding
        least.append(window.least_input if can_be_short and not is_refused else 0)
    input_checks.require_sizes(match.build, x, least)


def _check_channels(match: Match, engines: frozenset[str], x: Value) -> bool:
    """Whether the input is proved right. qnnpack counts the channels only of its first one."""
    wanted = features.taken_by(match.node)
    assert wanted is not None
    if "qnnpack" in engines and match.features != wanted:
        match.build.inline(input_checks.check_features, x, 1, wanted.size)
    return match.features == wanted


def with_channels_repeated(x: Tensor, times: int) -> Tensor:
    """The input with a channel for each output, so that a depthwise convolution needs no multiplier."""
    pixels = x.movedim(1, -1)
    return pixels.unsqueeze(-1).expand(list(pixels.size()) + [times]).flatten(-2).movedim(-1, 1)


def _can_overrun(conv: Node) -> bool:
    """Whether fbgemm may pick its 3-d depthwise kernel, which writes past the end of a tiny result."""
    wanted, windows = features.taken_by(conv), geometry.windows(conv)
    is_depthwise = wanted is not None and wanted.axes == 3 and wanted.size == geometry.groups(conv)
    keeps_size = all(w.size in (3, 5) and w.span == w.size == 2 * w.padding + 1 for w in windows)
    return is_depthwise and keeps_size and any(window.padding > 1 for window in windows)


def _grown_to(x: Tensor, least: list[int]) -> Tensor:
    depth, height, width = least[0] - x.size(2), least[1] - x.size(3), least[2] - x.size(4)
    if depth <= 0 and height <= 0 and width <= 0:
        return x
    return padded_with_zeros(x, [0, max(width, 0), 0, max(height, 0), 0, max(depth, 0)])


def _cropped(y: Tensor, x: Tensor, stride: list[int]) -> Tensor:
    depth = (x.size(2) + stride[0] - 1) // stride[0]
    height = (x.size(3) + stride[1] - 1) // stride[1]
    width = (x.size(4) + stride[2] - 1) // stride[2]
    return y[:, :, :depth, :height, :width]


def _transposed_conv(engines: frozenset[str], match: Match) -> Value:
    node, axes = match.node, geometry.spatial_axes(match.node)
    op = f"quantized::conv_transpose{axes}d"
    settings = [geometry.per_axis(node, key) for key in ("stride", "padding", "output_padding", "dilation")]
    packed = pack(match, engines, f"{op}_prepack", *settings, geometry.groups(node))

    def kernel(x: Value) -> Value:
        _check_channels(match, engines, x)
        return match.build.op(op, x, packed, *match.output_args)

    y = match.batched(axes + 2, kernel)
    return match.build.op("aten::relu", y) if match.tail else y
