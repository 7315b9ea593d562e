"""Runs a dynamic linear layer in one call with the norm and the hidden layer before it.

    %n = layer_norm(%x)
    %h = gelu(linear(%n))             %y = linear_block(%x, ...)
    %y = linear(%h) + %x

The kernel normalizes each row as it quantizes it, and takes the rows through both layers a block at a time.
So neither ``%n`` nor the wide ``%h`` is ever whole in memory.
"""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch

from ...analysis import effects
from ...backend.fusions import FusedBlock, PlannedOp, then
from ...backend.match import Match
from ...ir import Builder, Constant, Node, Value, namespaces
from ...ir.patterns import Found, Pattern, either, op, operand
from ...ops import channel_axes
from ...quant.precision import Scheme
from . import dynamic_linear, schemas, transformer

# The kernel gates whole NR blocks of each half.
_GATED_MULTIPLE = 32


def _pattern() -> Pattern:
    """A linear layer after a hidden layer, a norm, or both. The first of these that is accepted wins."""
    x = operand("x")
    norm = either(op("aten::layer_norm", x, ...), op(f"{namespaces.COMPOSITES}::rms_norm", x, ...)).named(
        "normalized"
    )

    def activated(source: Pattern) -> Pattern:
        hidden = then(source, "linear")
        return either(dynamic_linear.gating(hidden), then(hidden, *schemas.ACTIVATIONS)).named("hidden")

    return then(either(activated(norm), activated(x), norm), "linear")


def _accepts(members: Sequence[PlannedOp], found: Found, quantized: Container[Value]) -> bool:
    has_norm, has_hidden = "normalized" in found, "hidden" in found
    if len(members) != 1 + has_norm + has_hidden:
        return False
    layers = members[has_norm:]
    if not all(map(_is_dynamic_float32, layers)) or not _only_adds(layers[-1]):
        return False
    first, last = layers[0].node, layers[-1].node
    if first.inputs[0] is not found["normalized" if has_norm else "x"]:
        return False
    if has_norm and not _takes_norm(members[0], first):
        return False
    return not has_hidden or _takes_hidden(first, [node for node in found.nodes if node is not last], found)


def _is_dynamic_float32(layer: PlannedOp) -> bool:
    is_dynamic = layer.decision.scheme is Scheme.DYNAMIC and channel_axes.is_linear(layer.node)
    return is_dynamic and layer.node.const("weight").dtype == torch.float32


def _only_adds(layer: PlannedOp) -> bool:
    """Whether a layer's epilogue is at most a sum."""
    sums = [[user.name] for user in layer.node.output.users if user.kind == "aten::add"]
    return list(layer.decision.fused) in ([], *sums)


def _takes_norm(norm: PlannedOp, layer: Node) -> bool:
    """Whether the norm is a plain one over the layer's features, which nothing else reads."""
    settings, features = transformer.norm_settings(norm.node), [layer.const("weight").shape[1]]
    if not norm.decision.has_float_kernel or effects.data_users(norm.node.output) != [layer]:
        return False
    if not all(isinstance(settings[name], Constant) for name in ("shape", "weight", "bias", "eps")):
        return False
    vectors = [vector for name in ("weight", "bias") if (vector := settings[name].data) is not None]
    is_plain = all(list(vector.shape) == features and vector.dtype == torch.float32 for vector in vectors)
    return is_plain and list(settings["shape"].data) in ([], features)


def _takes_hidden(layer: Node, nodes: Sequence[Node], found: Found) -> bool:
    """Whether only the last layer needs what the hidden layer's ``nodes`` compute, or even their shapes."""
    inner = [
        node.output for node in nodes if node.output not in (found["hidden"], found.values.get("normalized"))
    ]
    if found["hidden"].users != [found.root] or any(user not in nodes for x in inner for user in x.users):
        return False
    return "half" not in found or len(layer.const("weight")) % _GATED_MULTIPLE == 0


def _emit(matches: Sequence[Match], operands: Mapping[str, Value]) -> list[Value | None]:
    *before, last = matches
    x, names = matches[0].node.inputs[0], ("eps", "is_centred", "weight", "bias")
    norm: Sequence[Any] = None, False, None, None
    hidden: Sequence[Any] = None, None, False, *schemas.activation(), False
    for match in before:
        if match.weights:
            layer = dynamic_linear.packed(match, match.weights[0], match.bias)
            hidden = *layer, *schemas.activation(*match.tail), dynamic_linear.is_gated(match)
        else:
            norm = [transformer.norm_settings(match.node)[name] for name in names]
            # What reads only the shape or the device of the norm's result must not keep the norm alive.
            # Only the check of kernels, which is a call, needs its values.
            normalized = match.node.output
            normalized.replace_uses(x, [user for user in normalized.users if not effects.is_opaque(user)])
    weights = dynamic_linear.packed(last, last.weights[0], last.bias)

    def call(build: Builder, _: list[Node], residual: Value | None) -> Value:
        return build.op(dynamic_linear.LINEAR_BLOCK, x, *weights, residual, *norm, *hidden)

    return [*[None] * len(before), dynamic_linear.with_residual(last, call)]


BLOCK = FusedBlock("linear block", _pattern(), _accepts, _emit)
