"""Float kernels for what lies between linear layers: attention, norms, rotary embedding and GELU.

    %y: Tensor? = jitquant_turbo::rotary(%x, [], %cos, %sin, ...)
    %z = If(%y is not None): %y, else: the body

A kernel checks its own arguments, and gives None for a call that it does not take.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ...backend.match import Match
from ...backend.target import Kernel
from ...ir import Builder, Constant, Node, Value, constant, types
from ...quant.precision import Scheme
from . import schemas

ATTENTION, EAGER_ATTENTION = schemas.op("attention"), schemas.op("eager_attention")
ROTARY, NORMALIZE = schemas.op("rotary"), schemas.op("normalize")

# The view of an operand that is read as it is.
_AS_IT_IS: list[int] = []


def kernels() -> dict[tuple[str, Scheme], Kernel]:
    norm = Kernel(NORMALIZE, _norm)
    by_name = {
        "attention": Kernel(ATTENTION, _attention),
        "eager_attention": Kernel(EAGER_ATTENTION, _eager_attention),
        "rotary": Kernel(ROTARY, _rotary),
        "gelu": Kernel(schemas.op("activate"), _gelu),
        **dict.fromkeys(("layer_norm", "add_layer_norm", "rms_norm", "add_rms_norm"), norm),
    }
    return {(name, Scheme.FLOAT): kernel for name, kernel in by_name.items()}


def has_result(build: Builder, call: Node) -> Value:
    """Whether the kernel took the call."""
    return build.op("aten::__isnot__", call.outputs[0], None)


def as_tensor(build: Builder, result: Value) -> Value:
    """A result of a kernel that took the call."""
    return build.node("prim::unchecked_cast", [result], [types.TENSOR]).output


def _or_body(match: Match, call: Node, count: int = 1) -> list[Value]:
    """The first ``count`` results of the call, or those of torch's ops if it was declined."""

    def results(taken: Match) -> Sequence[Value]:
        tensors = [as_tensor(taken.build, result) for result in call.outputs[:count]]
        # A result that nothing uses was not asked for.
        return tensors + tensors[:1] * (len(match.node.outputs) - count)

    return match.or_fallback(has_result(match.build, call), results)


def _heads(node: Node) -> list[Any]:
    """The arguments for the query, the key and the value."""
    return [argument for x in node.inputs[:3] for argument in (x, _AS_IT_IS)]


def _attention(match: Match) -> list[Value]:
    settings = map(match.node.arg, ("mask", "is_causal", "scale", "enable_gqa"))
    return _or_body(match, match.build.invoke(ATTENTION, *_heads(match.node), *settings))


def _eager_attention(match: Match) -> list[Value]:
    node, scale = match.node, match.node.arg("scale")
    if node.const("divisor") is not None:
        scale = match.build.op("aten::div.float", 1.0, node.arg("divisor"))
    elif constant(scale) is None:
        scale = Constant(1.0)
    masks = map(node.arg, ("bias", "second_bias", "hidden", "fill"))
    return _or_body(match, match.build.invoke(EAGER_ATTENTION, *_heads(node), scale, *masks))


def _rotary(match: Match) -> list[Value]:
    x, *rest = match.node.inputs
    return _or_body(match, match.build.invoke(ROTARY, x, _AS_IT_IS, *rest))


def _norm(match: Match) -> list[Value]:
    node = match.node

    def given(name: str) -> Value | None:
        return node.arg(name) if node.has_arg(name) else None

    eps = torch.finfo(torch.float32).eps if node.const("eps") is None else node.arg("eps")
    shape = given("normalized_shape") or node.arg("shape")
    keeps_sum = len(node.outputs) > 1 and bool(node.outputs[1].users)
    call = match.build.invoke(
        NORMALIZE,
        node.inputs[0],
        given("residual"),
        shape=[] if constant(shape) is None else shape,
        weight=given("weight"),
        bias=given("bias"),
        eps=eps,
        is_centred=node.kind.endswith("layer_norm"),
        keeps_sum=keeps_sum,
    )
    return _or_body(match, call, 2 if keeps_sum else 1)


def _gelu(match: Match) -> list[Value]:
    x = match.node.inputs[0]
    arguments = *schemas.operand(x), *schemas.activation(match.node), *schemas.output(None)
    is_float32 = match.build.op("aten::eq.int", match.build.op("prim::dtype", x), torch.float32)
    return match.or_fallback(is_float32, lambda taken: taken.build.op(schemas.op("activate"), *arguments))
