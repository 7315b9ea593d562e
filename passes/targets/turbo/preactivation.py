"""Runs a batch norm and its ReLU, and a concatenation before them, inside the 1x1 convolution that follows.

%joined = cat([%a, %b, ...], 1)
%activated = affine(%joined, ..., "relu")
%y = convolution(%activated, ...)                %y = preactivated_convolution([%a, %b, ...], ...)
"""

import math
from collections.abc import Container, Mapping, Sequence

import torch

from ...backend.fusions import FusedBlock, PlannedOp, then
from ...backend.match import Match
from ...ir import Builder, Value
from ...ir.patterns import Found, Pattern, either
from ...ops import geometry
from ...ops.batch_norm import gain_and_bias
from ...quant.precision import Precision
from . import layers, schemas


def _pattern() -> Pattern:
    norm = then(Pattern(), "batch_norm")
    return then(either(then(norm, "relu", "clamp"), norm).named("activated"), "conv")


def _accepts(members: Sequence[PlannedOp], found: Found, quantized: Container[Value]) -> bool:
    if len(members) != 2 or any(member.decision.precision is not Precision.STATIC for member in members):
        return False
    norm, conv = (member.node for member in members)
    activated = found["activated"]
    # What reads only a shape would keep the batch norm alive.
    is_private = activated.users == [conv] and norm.output.users in ([conv], [activated.node])
    has_batch = norm.rank == geometry.spatial_axes(conv) + 2
    return activated in quantized and is_private and has_batch and layers.is_pointwise(conv)


def _emit(matches: Sequence[Match], operands: Mapping[str, Value]) -> list[Value | None]:
    norm, conv = matches
    x, clamp = norm.inputs[0].qparams, schemas.activation(*norm.tail)
    limits = {"none": (-math.inf, math.inf), "relu": (0.0, math.inf)}.get(clamp.name, clamp[1:])
    gain, bias = (vector.float() for vector in gain_and_bias(norm.node, torch.float64))
    first = _parts(norm), x.scale, x.zero_point, gain, bias, *limits, *norm.output_args
    layer = layers.packed(conv), *layers.post_ops(conv)
    return [None, conv.build.op(schemas.op("preactivated_convolution"), *first, *layer)]


def _parts(norm: Match) -> list[Value]:
    """The operands of the concatenation of channels that the norm reads, or else the norm's own."""
    cat, qparams = norm.x.made_by(schemas.op("cat")), norm.inputs[0].qparams
    if cat is None or cat.const("dim") not in (1, 1 - (norm.node.rank or 0)):
        return [norm.x]

    def requantized(part: Value, *own: object) -> Value:
        arguments = part, *own, *schemas.Activation(), *schemas.output(qparams)
        if own == schemas.output(qparams):
            return part
        # Each layer of a dense block reads the same parts again.
        once: Value = norm.packer.once(
            (part, qparams), lambda: Builder.after(part.node).op(schemas.op("activate"), *arguments)
        )
        return once

    parts = cat.arg("parts").node.inputs
    return list(map(requantized, parts, cat.const("scales"), cat.const("zero_points")))


BLOCK = FusedBlock("preactivated convolution", _pattern(), _accepts, _emit)
