"""Depthwise convolutions that stay in float, as they do in trained mobile networks.

One kernel can also run the static 1x1 convolution before it, and the global average after it::

    %wide = convolution(%x, ..., "silu")
    %y = silu(conv2d(%wide, ...))                 %y, %mean = expand_depthwise(%x, ...)
    %mean = mean(%y, [2, 3])
"""

from collections.abc import Container, Mapping, Sequence

import torch

from ...backend.fusions import FusedBlock, PlannedOp, chain, then
from ...backend.match import Match
from ...backend.target import Kernel, Trap
from ...ir import Node, Value
from ...ir.patterns import Found, Pattern, either
from ...ops import geometry
from ...quant.precision import Precision, Scheme
from . import layers, schemas, spatial
from .transformer import as_tensor

FLOAT_DEPTHWISE, EXPAND_DEPTHWISE = map(schemas.op, ("float_depthwise", "expand_depthwise"))
# The library's kMaxWindowSetting and kKR.
_MAX_WINDOW_SETTING = 128
_K_GROUP = 4
# With fewer channels, most lanes of each vector are unused.
_MIN_CHANNELS = 8


def kernels() -> dict[tuple[str, Scheme], Kernel]:
    traps = [
        Trap("it has three axes", lambda op: geometry.spatial_axes(op.node) == 3),
        Trap(
            f"it is not depthwise over at least {_MIN_CHANNELS} channels",
            lambda op: not _is_depthwise(op.node),
        ),
        Trap(f"its window or its stride is over {_MAX_WINDOW_SETTING}", lambda op: _is_too_wide(op.node)),
        schemas.SCALED_ELU,
    ]
    kernel = Kernel(FLOAT_DEPTHWISE, _alone, traps, float_output=True, float_tails=schemas.ACTIVATION_TAILS)
    return {("conv", Scheme.FLOAT): kernel}


def _is_depthwise(conv: Node) -> bool:
    weight = conv.const("weight")
    has_shape = weight.shape[:2] == (geometry.groups(conv), 1) and len(weight) >= _MIN_CHANNELS
    return bool(has_shape and weight.dtype == torch.float32)


def _is_too_wide(conv: Node) -> bool:
    return any(max(each.stride, each.span) > _MAX_WINDOW_SETTING for each in geometry.windows(conv))


def _alone(match: Match) -> Value:
    return _call(None, match, with_mean=False)[0]


def _call(expansion: Match | None, conv: Match, with_mean: bool) -> Sequence[Value]:
    node, weight = conv.node, conv.node.const("weight")
    if expansion:
        first = *schemas.operand(expansion.inputs[0]), layers.packed(expansion)
        operands: Sequence[object] = *first, *schemas.activation(*expansion.tail)
    else:
        operands = schemas.operand(conv.unconverted(node.inputs[0]))
    by_tap = conv.packer.once(
        (weight, FLOAT_DEPTHWISE), lambda: weight.detach()[:, 0].movedim(0, -1).contiguous()
    )
    settings = [geometry.per_axis(node, name) for name in ("stride", "padding", "dilation")]
    layer = by_tap, schemas.bias_or_zeros(conv, conv.bias, len(weight)), *settings
    name = EXPAND_DEPTHWISE if expansion else FLOAT_DEPTHWISE
    return conv.build.invoke(name, *operands, *layer, *schemas.epilogue(conv, conv.tail), with_mean).outputs


def _activated(conv: Pattern) -> Pattern:
    return either(*(chain(conv, tail) for tail in schemas.ACTIVATION_TAILS), conv)


def _pattern() -> Pattern:
    """A convolution with another before it, the global average after it, or both."""
    expanded = then(_activated(then(Pattern(), "conv")).named("wide"), "conv")
    result = _activated(either(expanded, then(Pattern(), "conv"))).named("result")
    mean = then(result, "adaptive_avg_pool", "mean").where(lambda y: spatial.is_global_average(y.node), "")
    return either(mean, expanded)


def _accepts(members: Sequence[PlannedOp], found: Found, quantized: Container[Value]) -> bool:
    has_expansion, has_mean = "wide" in found, "result" in found
    if len(members) != 1 + has_expansion + has_mean:
        return False
    conv = members[has_expansion]
    if not conv.decision.has_float_kernel:
        return False
    if has_expansion and not _is_expansion(members[0], conv.node, found["wide"], quantized):
        return False
    if has_mean:
        mean, is_whole = members[-1], found["result"].node.name == conv.decision.last
        is_alike = spatial.averaged_axes(mean.node) == geometry.spatial_axes(conv.node)
        return is_whole and is_alike and mean.decision.scheme is Scheme.FLOAT and not mean.decision.fused
    return True


def _is_expansion(layer: PlannedOp, reader: Node, wide: Value, quantized: Container[Value]) -> bool:
    """Whether this is a static 1x1 convolution whose floats, and even their shapes, only ``reader`` needs."""
    node = layer.node
    if layer.decision.precision is not Precision.STATIC or wide in quantized:
        return False
    if wide.users != [reader] or (node.output is not wide and node.output.users != [wide.node]):
        return False
    is_plain = layers.is_pointwise(node) and node.const("weight").shape[1] % _K_GROUP == 0
    return is_plain and geometry.spatial_axes(node) == geometry.spatial_axes(reader)


def _emit(matches: Sequence[Match], operands: Mapping[str, Value]) -> list[Value | None]:
    has_expansion, has_mean = "wide" in operands, "result" in operands
    conv = matches[has_expansion]
    y, mean = _call(matches[0] if has_expansion else None, conv, has_mean)
    if not has_mean:
        return [None, y]
    mean = spatial.shaped_as_result(conv.build, matches[-1].node, as_tensor(conv.build, mean))
    return [*[None] * has_expansion, y, mean]


BLOCK = FusedBlock("depthwise block", _pattern(), _accepts, _emit, further_results=["result"])
