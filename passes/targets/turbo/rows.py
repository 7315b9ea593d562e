"""Dynamic linear layers and tables. They take one kind of pack, so a tied pair shares it."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ...analysis import effects
from ...backend import embeddings
from ...backend.match import Match
from ...backend.target import Kernel, Trap
from ...ir import Builder, Node, Value
from ...ops import table
from ...quant.fitted import FittedWeight
from ...quant.formats import FITTED_INT4, INT8
from ...quant.request import Scheme
from ...quant.rotation import RotatedWeight
from ...quant.weights import QuantizedWeight, Weight
from . import calls

_LINEAR, _EMBEDDING = calls.op("dynamic_linear"), calls.op("embedding")
_FORMATS = (INT8, FITTED_INT4)
_MOST_FEATURES = 65_000

_TOO_WIDE = Trap(
    f"its rows have over {_MOST_FEATURES:,} weights",
    lambda op: op.node.const("weight").shape[-1] > _MOST_FEATURES,
)


def kernels() -> dict[tuple[str, Scheme], Kernel]:
    linear = Kernel(_LINEAR, _linear, [_TOO_WIDE], formats=_FORMATS, takes_rows=True, float_tails=_tails)
    bags = "embedding_bag", Scheme.WEIGHT_ONLY
    return {
        # Torch's kernel takes plain bytes. The result may run on Arm, where that checks no indices.
        bags: embeddings.kernels(frozenset({"qnnpack"}))[bags],
        ("linear", Scheme.DYNAMIC): linear,
        ("embedding", Scheme.WEIGHT_ONLY): replace(linear, label=_EMBEDDING, emit=_embedding),
    }


def activation_of(value: Value) -> Node | None:
    """The value's only reader, if that is an activation that the kernel can apply."""
    user = effects.only_data_user(value)
    entry = table.lookup(user) if user else None
    if user is None or entry is None or entry.name not in calls.ACTIVATIONS or entry.refusal(user):
        return None
    has_tensor_limits = any(setting.is_tensor for setting in user.inputs[1:])
    return None if has_tensor_limits or calls.is_scaled_elu(user) else user


def gate_of(value: Value) -> tuple[Node, Node, Value] | None:
    """For ``activation(value) * other``: the activation, the product and the other factor."""
    activation = activation_of(value)
    product = activation and combined(activation.output, "mul")
    if activation is None or product is None:
        return None
    return activation, product, other_operand(product, activation.output)


def _tails(layer: Node) -> Iterator[list[Node]]:
    """A gate or an activation, then a residual sum, or as many of these as there are."""
    activation = activation_of(layer.output)
    first = _gating(layer) or ([activation] if activation else [])
    total = combined([layer, *first][-1].output, "add")
    if total is not None and layer.const("weight").dtype == torch.float32:
        yield [*first, total]
    if first:
        yield first


def _gating(layer: Node) -> list[Node]:
    """The ops of ``activation(first half) * second half``, in program order."""
    half, is_odd = divmod(len(layer.const("weight")), 2)
    parts = {
        user.const("start"): user
        for user in layer.output.users
        if user.kind == "aten::narrow" and (user.const("dim"), user.const("length")) == (-1, half)
    }
    if is_odd or parts.keys() != {0, half}:
        return []
    gate = gate_of(parts[0].output)
    if gate is None or gate[2] is not parts[half].output:
        return []
    return [parts[0], parts[half], *gate[:2]]


def combined(value: Value, name: str) -> Node | None:
    """The value's only reader, if that is the entry ``name`` on it and another tensor."""
    user = effects.only_data_user(value)
    entry = table.lookup(user) if user else None
    if user is None or entry is None or entry.name != name or entry.refusal(user):
        return None
    return user if user.inputs.count(value) == 1 else None


def other_operand(node: Node, value: Value) -> Value:
    return node.inputs[1] if node.inputs[0] is value else node.inputs[0]


def _linear(match: Match) -> Value:
    is_gated = any(node.kind == "aten::mul" for node in match.tail)
    arguments = match.node.inputs[0], *packed(match, match.weights[0], match.bias)

    def call(build: Builder, residual: Value | None = None) -> Value:
        return build.op(_LINEAR, *arguments, *calls.activation(*match.tail), is_gated, residual)

    group = [match.node, *match.tail]
    if group[-1].kind != "aten::add":
        return call(match.build)
    before, last = group[-2:]
    residual = other_operand(last, before.output)
    if residual.made_by(_LINEAR, _EMBEDDING):
        return call(match.build, residual)

    def apart(build: Builder) -> Value:
        y = call(build)
        return build.op("aten::add.Tensor", *(y if x is before.output else x for x in last.inputs[:2]))

    return match.build.choose(match.build.inline(_is_plain, residual), lambda b: call(b, residual), apart)


def _is_plain(residual: Tensor) -> bool:
    """Any other operand gives a sum its own dtype or strides."""
    return residual.dtype == torch.float32 and residual.is_contiguous()


def _embedding(match: Match) -> Value:
    table_arguments = packed(match, match.weights[0], match.tied_bias)
    return match.build.op(_EMBEDDING, match.node.arg("indices"), *table_arguments)


def packed(match: Match, weight: Weight, bias: Tensor | None) -> tuple[Value, Tensor | None, bool]:
    """The arguments ``packed``, ``factors`` and ``rotated``."""
    if isinstance(weight, RotatedWeight):
        return packed(match, weight.rounded, bias)[0], weight.basis.factors, True
    if isinstance(weight, QuantizedWeight):
        return calls.packed(match, weight.levels, weight.scale, bias), None, False
    assert isinstance(weight, FittedWeight)
    outputs, features = weight.shape
    grids = match.packer.tensor(weight, "nibbles"), weight.scale, weight.zero_point
    arguments = *grids, calls.bias_or_zeros(match, bias, outputs), features
    pack = match.packer.pack(match.build, calls.op("pack_4bit"), *arguments, unpack=calls.op("unpack_4bit"))
    return pack, None, False
