"""The composite ops of transformers, each as its body and its spellings.

A body keeps all that its spellings mean, at any rank and float dtype, so that fusing needs no proof of
shapes. A kernel checks at run time for the case that it knows, and leaves the others to the body.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ir import Value, constant
from ..ir.patterns import Pattern, either, known, op, operand
from .composite import Composite
from .geometry import NO_END


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """Torch's own op. Its mask may be boolean, and a query that sees no key gives zeros."""
    return F.scaled_dot_product_attention(
        query, key, value, mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _attention() -> Pattern:
    leading = map(operand, ("query", "key", "value", "mask"))
    trailing = map(operand, ("is_causal", "scale", "enable_gqa"))
    return op("aten::scaled_dot_product_attention", *leading, 0.0, *trailing)


def _scores(
    query: Tensor, transposed_key: Tensor, scale: float | None, divisor: float | None, bias: Tensor | None
) -> Tensor:
    scores = query @ transposed_key
    if scale is not None:
        scores = scores * scale
    if divisor is not None:
        scores = scores / divisor
    if bias is not None:
        scores = scores + bias
    return scores


def _scaled_scores() -> Pattern:
    qk = operand("query") @ operand("transposed_key")
    return either(qk * operand("scale"), qk / operand("divisor"), qk)


def _weighted_values(scores: Pattern) -> Pattern:
    widened = either(scores, op("aten::to.dtype", scores, torch.float32, ...))
    weights = op("aten::softmax", widened, -1, either(None, torch.float32))
    # The matmul requires one dtype, so any cast here is to that of the values.
    cast = op(("aten::to.dtype", "aten::type_as"), weights, ...)
    return either(weights, cast) @ operand("value")


def eager_attention(
    query: Tensor,
    transposed_key: Tensor,
    value: Tensor,
    scale: float | None = None,
    divisor: float | None = None,
    bias: Tensor | None = None,
    second_bias: Tensor | None = None,
    hidden: Tensor | None = None,
    fill: float = 0.0,
) -> Tensor:
    """Attention that is written out. Its masks are added or filled in, and may broadcast the scores."""
    scores = _scores(query, transposed_key, scale, divisor, bias)
    if second_bias is not None:
        scores = scores + second_bias
    if hidden is not None:
        scores = scores.masked_fill(hidden, fill)
    return torch.softmax(scores, -1).type_as(value) @ value


def _eager_attention() -> Pattern:
    scaled, bias = _scaled_scores(), operand("bias")
    biased = either(scaled + bias, op("aten::baddbmm", bias, operand("query"), operand("transposed_key")))
    summed = either(biased + operand("second_bias"), biased, scaled)
    return _weighted_values(
        either(op("aten::masked_fill", summed, operand("hidden"), operand("fill")), summed)
    )


def window_attention(
    query: Tensor,
    transposed_key: Tensor,
    value: Tensor,
    by_window: list[int],
    mask: Tensor,
    shape: list[int],
    scale: float | None = None,
    divisor: float | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Attention in windows, as in Swin. A view splits the batch into images and windows, to add a mask."""
    scores = _scores(query, transposed_key, scale, divisor, bias)
    scores = (scores.reshape(by_window) + mask).reshape(shape)
    return torch.softmax(scores, -1).type_as(value) @ value


def _window_attention() -> Pattern:
    scaled, views = _scaled_scores(), ("aten::reshape", "aten::view")
    split = op(views, either(scaled + operand("bias"), scaled), operand("by_window"))
    return _weighted_values(op(views, split + operand("mask"), operand("shape")))


def add_layer_norm(
    x: Tensor, residual: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """The norm of a sum over its last axis, and the sum."""
    total = x + residual
    return torch.layer_norm(total, shape, weight, bias, eps), total


def _sum() -> Pattern:
    return op("aten::add.Tensor", operand("x"), operand("residual")).named("total")


def _last_axis() -> Pattern:
    return known("shape").where(lambda shape: len(constant(shape)) == 1, "it normalizes several axes")


def _add_layer_norm() -> Pattern:
    return op("aten::layer_norm", _sum(), _last_axis(), *map(operand, ("weight", "bias", "eps")), ...)


def rms_norm(
    x: Tensor, eps: float | None, weight: Tensor | None = None, shape: list[int] | None = None
) -> Tensor:
    """The RMS norm over the last axis. Only torch's own op has a ``shape``, and may go without ``eps``."""
    if shape is not None:
        y = torch.rms_norm(x, shape, weight, eps)
    else:
        assert eps is not None
        y = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)
        if weight is not None:
            y = weight * y
    return y


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    eps: float | None,
    weight: Tensor | None = None,
    shape: list[int] | None = None,
) -> tuple[Tensor, Tensor]:
    """The RMS norm of a sum, and the sum."""
    total = x + residual
    return rms_norm(total, eps, weight, shape), total


def _rms_norms(x: Pattern) -> list[Pattern]:
    square = either(op("aten::pow", x, 2), op("aten::square", x), x * x)
    power = op("aten::mean", square, [-1], True) + operand("eps")
    unit = either(x * op("aten::rsqrt", power), x / op("aten::sqrt", power))
    weight = known("weight").where(lambda value: value.is_tensor, "its weight is a number")
    builtin = op("aten::rms_norm", x, _last_axis(), operand("weight"), operand("eps"))
    return [either(weight * unit, unit), builtin]


def gelu_tanh(x: Tensor) -> Tensor:
    """GELU by its approximation with tanh."""
    return F.gelu(x, approximate="tanh")


def decomposed_gelu() -> Pattern:
    x, root, cubic = operand("x"), math.sqrt(2 / math.pi), 0.044715
    cube = either(op("aten::pow", x, 3), x * x * x)
    inner = either(root * (x + cubic * cube), (root * x) * (1 + cubic * x * x))
    gate = 1 + op("aten::tanh", inner)
    return either((0.5 * x) * gate, x * (0.5 * gate), 0.5 * (x * gate))


def rotary(x: Tensor, cos: Tensor, sin: Tensor, axis: int, half: int | None = None) -> Tensor:
    """Rotary embedding, which pairs each feature of the first half with one of the second."""
    if half is None:
        first, second = x.chunk(2, axis)
    else:
        first, second = torch.ops.aten.slice(x, axis, None, half), torch.ops.aten.slice(x, axis, half)
    return x * cos + torch.cat([-second, first], -1) * sin


def _rotary() -> Pattern:
    x, axis, half = operand("x"), known("axis"), operand("half")
    first = op("aten::slice", x, axis, either(0, None), half)
    second = op("aten::slice", x, axis, half, either(NO_END, None))
    sliced = op("prim::ListConstruct", op("aten::neg", second), first)
    first_chunk = op("prim::ListUnpack", op("aten::chunk", x, 2, axis))
    chunked = op("prim::ListConstruct", op("aten::neg", Pattern()), first_chunk)
    halves = either(sliced, chunked.where(_swaps_chunks, "it does not swap the two halves"))
    return x * operand("cos") + op("aten::cat", halves, -1) * operand("sin")


def _swaps_chunks(halves: Value) -> bool:
    negated, first = halves.node.inputs
    return first.node.outputs == [first, negated.node.inputs[0]]


# Of two that end in one op, the earlier is preferred.
COMPOSITES = (
    Composite(attention, [_attention()]),
    Composite(eager_attention, [_eager_attention()]),
    Composite(window_attention, [_window_attention()]),
    Composite(add_layer_norm, [_add_layer_norm()], ["total"]),
    Composite(add_rms_norm, _rms_norms(_sum()), ["total"]),
    Composite(rms_norm, _rms_norms(operand("x"))),
    Composite(rotary, [_rotary()]),
    Composite(gelu_tanh, [decomposed_gelu(), op("aten::gelu", operand("x"), approximate="tanh")]),
)
