"""Dynamic linear layers and embeddings. They take one kind of pack, so a tied pair shares it."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...backend import embeddings
from ...backend.fusions import HEAD, Tail, then
from ...backend.match import Match
from ...backend.target import Kernel, Trap
from ...ir import Builder, Node, Value
from ...ir.patterns import Pattern, known, op, operand
from ...ops import channel_axes
from ...quant.formats import INT8, SEARCHED_INT4
from ...quant.mse_search import SearchedWeight
from ...quant.precision import Scheme
from ...quant.rotation import RotatedWeight
from ...quant.weights import QuantizedWeight, Weight
from . import schemas

LINEAR, LINEAR_BLOCK = schemas.op("dynamic_linear"), schemas.op("linear_block")
_EMBEDDING = schemas.op("embedding")
_FORMATS = (INT8, SEARCHED_INT4)

_TOO_WIDE = Trap(
    f"its rows have over {schemas.LARGEST_FILTER:,} weights",
    lambda op: op.node.const("weight").shape[-1] > schemas.LARGEST_FILTER,
)


def _ends_the_row(half: Value) -> bool:
    return bool(2 * half.node.const("length") == len(half.node.inputs[0].node.const("weight")))


def gating(result: Pattern) -> Pattern:
    """``activation(first half) * second half`` of a linear layer's result."""
    y, half = result.where(lambda y: channel_axes.is_linear(y.node), ""), known("half")
    first, second = op("aten::narrow", y, -1, 0, half), op("aten::narrow", y, -1, half, half)
    return op("aten::mul.Tensor", then(first, *schemas.ACTIVATIONS), second.where(_ends_the_row, ""))


# A gate or an activation, then a residual sum, or as many of these as there are.
_GATING = gating(operand(HEAD))
_TAILS: tuple[Tail, ...] = (
    then(_GATING, "add"),
    _GATING,
    *(tail for tail in schemas.LAYER_TAILS if tail[0] != "add" or len(tail) == 1),
)


def kernels() -> dict[tuple[str, Scheme], Kernel]:
    linear = Kernel(
        LINEAR,
        _linear,
        [_TOO_WIDE, schemas.SCALED_ELU, schemas.CAST_BEFORE_SUM],
        formats=_FORMATS,
        takes_rows=True,
        float_tails=_TAILS,
    )
    embedding = Kernel(_EMBEDDING, _embedding, [_TOO_WIDE], formats=_FORMATS, takes_rows=True)
    bags = "embedding_bag", Scheme.WEIGHT_ONLY
    return {
        # Torch's kernel takes plain bytes. The result may run on Arm, where that checks no indices.
        bags: embeddings.kernels(frozenset({"qnnpack"}))[bags],
        ("linear", Scheme.DYNAMIC): linear,
        ("embedding", Scheme.WEIGHT_ONLY): embedding,
    }


def _linear(match: Match) -> Value:
    arguments = match.node.inputs[0], *packed(match, match.weights[0], match.bias)

    def call(build: Builder, tail: list[Node], residual: Value | None) -> Value:
        return build.op(LINEAR, *arguments, *schemas.activation(*tail), is_gated(match), residual)

    return with_residual(match, call)


def is_gated(match: Match) -> bool:
    return any(node.kind == "aten::mul" for node in match.tail)


def with_residual(match: Match, call: Callable[[Builder, list[Node], Value | None], Value]) -> Value:
    """``schemas.with_residual``, for a kernel that adds contiguous floats."""

    def fits(residual: Value) -> Value | None:
        is_ours = residual.made_by(LINEAR, LINEAR_BLOCK, _EMBEDDING)
        return None if is_ours else match.build.inline(_is_plain, residual)

    return schemas.with_residual(match, call, fits)


def _is_plain(residual: Tensor) -> bool:
    """Any other operand gives a sum its own dtype or strides."""
    return residual.dtype == torch.float32 and residual.is_contiguous()


def _embedding(match: Match) -> Value:
    arguments = packed(match, match.weights[0], match.tied_bias)
    return match.build.op(_EMBEDDING, match.node.arg("indices"), *arguments)


def packed(match: Match, weight: Weight, bias: Tensor | None) -> tuple[Value, Tensor | None, bool]:
    """The arguments ``packed``, ``factors`` and ``rotated``."""
    if isinstance(weight, RotatedWeight):
        return packed(match, weight.quantized, bias)[0], weight.rotation.factors, True
    if isinstance(weight, QuantizedWeight):
        return schemas.packed(match, weight.levels, weight.scale, bias), None, False
    assert isinstance(weight, SearchedWeight)
    outputs, features = weight.shape
    quantized = match.packer.tensor(weight, "nibbles"), weight.scale, weight.zero_point
    arguments = *quantized, schemas.bias_or_zeros(match, bias, outputs), features
    pack = match.packer.pack(
        match.build, schemas.op("pack_4bit"), *arguments, unpack=schemas.op("unpack_4bit")
    )
    return pack, None, False
