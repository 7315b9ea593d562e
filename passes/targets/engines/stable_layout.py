"""Forms of a convolution that are fast at any shape under the x86 and onednn engines.

With AVX-512 VNNI these engines run oneDNN's convolution, which picks a weight layout from the input's
shape. Torch keeps the first call's layout and reorders it for any other, which takes a hundred times the
convolution's own time if either layout has blocks of 48 outputs. So such a layer takes one of three forms:

- Under x86, one weight zero point that is not 0 sends it to fbgemm. The onednn engine would refuse that.
- A pointwise convolution runs as a linear layer, whose weight keeps one layout.
- Any other gets a second weight with 16 unused outputs, for the shapes that calibration did not see.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ...backend.match import Match
from ...backend.pointwise_convolutions import on_pixels
from ...ir import Builder, Node, Value
from ...ops import geometry
from ...quant.weight_limits import PAIR_LIMIT, WEIGHT_LIMIT, pair_bound
from ...quant.weights import QuantizedWeight

_LANES = 16
# A pointwise layer with more outputs may get blocks of 48 even if those do not divide them.
_STABLE_POINTWISE_OUTPUTS = 128
# Reordering this many weights slowly takes 0.2 ms.
_FEW_WEIGHTS = 4096


def may_change_layout(conv: Node) -> bool:
    shape = geometry.weight_shape(conv)
    if shape is None or math.prod(shape) <= _FEW_WEIGHTS or shape[1] == 1 < geometry.groups(conv):
        return False
    outputs = shape[0] // geometry.groups(conv)
    if is_pointwise(conv) and outputs > _STABLE_POINTWISE_OUTPUTS:
        return True
    return bool(math.ceil(outputs / _LANES) % 3 == 0)


def is_pointwise(conv: Node) -> bool:
    return all(window.size == 1 for window in geometry.windows(conv))


def with_a_zero_point(weight: QuantizedWeight) -> QuantizedWeight:
    """The same values, with one channel's integers and zero point shifted by 1 without saturating."""
    weight = _per_channel(weight)
    if weight.zero_point.any():
        return weight
    qvalues = weight.levels.float()
    allowed = pair_bound(qvalues).clamp(min=PAIR_LIMIT)
    for shift in (1, -1):
        moved = qvalues + shift
        fits = (moved.flatten(1).abs().amax(1) <= WEIGHT_LIMIT) & (pair_bound(moved) <= allowed)
        if fits.any():
            channel = int(fits.nonzero()[0])
            result = replace(weight, levels=weight.levels.clone(), zero_point=weight.zero_point.clone())
            result.levels[channel] += shift
            result.zero_point[channel] = shift
            return result
    return weight


def _per_channel(weight: QuantizedWeight) -> QuantizedWeight:
    scale, zero_point = (x.expand(len(weight.levels)).contiguous() for x in (weight.scale, weight.zero_point))
    return QuantizedWeight(weight.levels, scale, zero_point, 0)


def as_linear(match: Match, x: Value, linear: Callable[[Value, Tensor, Tensor | None], Value]) -> Value:
    """A pointwise convolution of a padded batch. ``linear`` emits a layer on rows, a weight and a bias."""
    build, groups = match.build, geometry.groups(match.node)
    weights = match.packer.once((match.weights[0], groups), lambda: _matrices(match, groups))
    biases = [None] * groups if match.bias is None else match.bias.chunk(groups)

    def by_group(rows: Value) -> Value:
        if groups == 1:
            return linear(rows, weights[0], biases[0])
        parts = build.op("aten::unflatten.int", rows, 1, [groups, weights[0].shape[1]])
        layers = enumerate(zip(weights, biases, strict=True))
        outputs = [linear(build.op("aten::select.int", parts, 1, at), *layer) for at, layer in layers]
        return build.op("quantized::cat", outputs, 1, *match.output_args)

    return on_pixels(build, x, geometry.per_axis(match.node, "stride"), by_group)


def _matrices(match: Match, groups: int) -> list[Tensor]:
    weight = _per_channel(match.weight(QuantizedWeight))
    chunks = (x.chunk(groups) for x in (weight.levels.flatten(1), weight.scale, weight.zero_point))
    parts = zip(*chunks, strict=True)
    return [QuantizedWeight(qvalues, scale, zero_point, 0).as_qint8() for qvalues, scale, zero_point in parts]


def by_shape(
    match: Match, x: Value, margins: list[int], conv: Callable[[Builder, Tensor, Tensor | None], Value]
) -> Value:
    """``conv`` emits the convolution of ``x`` by a weight and a bias. ``x`` is padded by ``margins``."""
    weight, groups = match.weight(QuantizedWeight), geometry.groups(match.node)
    outputs = len(weight.levels) // groups
    wide = match.packer.once((weight, groups), lambda: _widened(weight, groups))
    # As a view of the wide weight, the plain one takes no room in the file.
    plain = match.packer.once(
        (weight, groups, "plain"), lambda: wide.narrow(0, 0, outputs) if groups == 1 else weight.as_qint8()
    )

    def widened(build: Builder) -> Value:
        bias = None if match.bias is None else _with_unused_outputs(match.bias, groups, 0)
        return build.inline(_without_idle_outputs, conv(build, wide, bias), groups, outputs)

    seen = match.usual_shape(margins) or []
    is_usual = match.build.op("aten::eq.int_list", match.build.op("aten::size", x), seen)
    return match.build.choose(is_usual, lambda build: conv(build, plain, match.bias), widened)


def _widened(weight: QuantizedWeight, groups: int) -> Tensor:
    weight = _per_channel(weight)
    scale = _with_unused_outputs(weight.scale, groups, float(weight.scale.max()))
    qvalues, zero_point = (_with_unused_outputs(x, groups, 0) for x in (weight.levels, weight.zero_point))
    return QuantizedWeight(qvalues, scale, zero_point, 0).as_qint8()


def _with_unused_outputs(tensor: Tensor, groups: int, value: float) -> Tensor:
    grouped = tensor.detach().unflatten(0, (groups, -1))
    unused = grouped.new_full((groups, _LANES, *tensor.shape[1:]), value)
    return torch.cat([grouped, unused], 1).flatten(0, 1)


def _without_idle_outputs(y: Tensor, groups: int, outputs: int) -> Tensor:
    pixels: Tensor = y.movedim(1, -1).unflatten(-1, [groups, y.size(1) // groups])
    return pixels.narrow(-1, 0, outputs).contiguous().flatten(-2).movedim(-1, 1)
