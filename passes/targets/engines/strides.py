"""Gives a tensor strides that agree with its memory layout, without a copy.

An axis of one element may have any stride, so one tensor can be both contiguous and channels-last,
or channels-last with strides that do not say so. Pooling, resizing and group norm choose their loop
by the memory, and lay out their result by the strides. Where the two disagree, it is scrambled.
"""

from torch import Tensor

from ...backend.match import Match
from ...ir import Value
from ...ops import kinds
from . import degenerate_shapes

_KEEPS_CHANNELS_LAST = (
    kinds.MAX_POOLS
    | kinds.AVERAGE_POOLS
    | kinds.aten("relu hardtanh clamp leaky_relu sigmoid hardsigmoid tanh")
    | {"quantized::hardswish", "quantized::elu"}
)
_SUMS = {"quantized::add", "quantized::add_relu"}
_SEQUENCE_CONVOLUTIONS = {"quantized::conv1d", "quantized::conv1d_relu"}
_CONVOLUTIONS = {f"quantized::conv{axes}d{tail}" for axes in (2, 3) for tail in ("", "_relu")}


def unambiguous(match: Match, x: Value) -> Value:
    """The first operand, as the batch ``x``, with strides that say channels-last if its memory is so."""
    is_plain = x.node.kind in _SEQUENCE_CONVOLUTIONS or _is_from_convolutions(x, match.features is not None)
    return x if is_plain else match.build.inline(_with_telling_strides, x)


def _is_from_convolutions(x: Value, channels_agree: bool) -> bool:
    """Whether a tensor still has the strides that convolutions give.

    A sum has those of its first operand, unless that is broadcast over the channels or beside a view.
    """
    pending, seen = [x], set()
    while pending:
        node = pending.pop().node
        if node in seen or node.kind in _CONVOLUTIONS:
            continue
        seen.add(node)
        if degenerate_shapes.crops_result(node):
            pending += node.blocks[1].results
        elif node.kind in _KEEPS_CHANNELS_LAST:
            pending.append(node.inputs[0])
        elif node.kind in _SUMS and channels_agree:
            first, second = node.inputs[:2]
            pending += [first] if second.made_by("aten::quantize_per_tensor") else [first, second]
        else:
            return False
    return True


def _with_telling_strides(x: Tensor) -> Tensor:
    pixels = x.movedim(1, -1)
    return pixels.flatten().view(pixels.size()).movedim(-1, 1) if pixels.is_contiguous() else x


def plainly_contiguous(x: Tensor) -> Tensor:
    """A tensor whose strides say contiguous if its memory is so."""
    return x.flatten().view(x.size()) if x.is_contiguous() else x
