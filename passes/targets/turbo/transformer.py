"""Float kernels for what lies between linear layers: attention, norms, rotary embedding and GELU.

    %y: Tensor? = jitquant_turbo::rotary(%x, [], %cos, %sin, ...)
    %z = If(%y is not None): %y, else: the body

A kernel checks its own arguments, and gives None for a call that it does not take.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...analysis import effects
from ...backend.match import Match
from ...backend.target import Kernel
from ...ir import Builder, Constant, Node, Role, Value, constant, types
from ...ops import table
from ...quant.precision import Scheme
from . import dynamic_linear, schemas

ATTENTION, EAGER_ATTENTION = schemas.op("attention"), schemas.op("eager_attention")
ATTENTIONS = (ATTENTION, f"{ATTENTION}_int16")
EAGER_ATTENTIONS = (EAGER_ATTENTION, f"{EAGER_ATTENTION}_int16")
INT16_ATTENTIONS = ATTENTIONS[1], EAGER_ATTENTIONS[1]
ROTARY, NORMALIZE = schemas.op("rotary"), schemas.op("normalize")

_DYNAMIC_LAYERS = (dynamic_linear.LINEAR, dynamic_linear.LINEAR_BLOCK)
# The view of an operand that is read as it is.
_AS_IT_IS: list[int] = []


def kernels() -> dict[tuple[str, Scheme], Kernel]:
    norm = Kernel(NORMALIZE, _norm)
    by_name = {
        "attention": Kernel(ATTENTION, _attention),
        "eager_attention": Kernel(EAGER_ATTENTION, _eager_attention),
        "window_attention": Kernel(EAGER_ATTENTION, _window_attention),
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


def call_behind(branch: Node, kinds: Sequence[str]) -> Node | None:
    """The call of one of these kernels, if this is the branch that falls back when it declines."""
    if branch.kind != "prim::If" or not branch.inputs[0].made_by("aten::__isnot__"):
        return None
    return branch.inputs[0].node.inputs[0].made_by(*kinds)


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


def _is_quantized_next(result: Value) -> bool:
    """Whether a result is rounded to 8 bits. Quantized layers are lowered first, so their kernels read it."""
    for user in effects.data_users(result):
        if user.role is Role.QUANTIZE or (user.kind in _DYNAMIC_LAYERS and user.inputs[0] is result):
            return True
        if table.describe(user).name == "shape" and any(map(_is_quantized_next, user.outputs)):
            return True
    return False


def _attend(match: Match, kinds: tuple[str, str], *settings: Any) -> list[Value]:
    """Operands of 16 bits add far less error than rounding the result does. Any other result stays float."""
    kind = kinds[_is_quantized_next(match.node.output)]
    return _or_body(match, match.build.invoke(kind, *_heads(match.node), *settings))


def _attention(match: Match) -> list[Value]:
    return _attend(match, ATTENTIONS, *map(match.node.arg, ("mask", "is_causal", "scale", "enable_gqa")))


def _scale(match: Match) -> Value:
    if match.node.const("divisor") is not None:
        return match.build.op("aten::div.float", 1.0, match.node.arg("divisor"))
    return Constant(1.0) if match.node.const("scale") is None else match.node.arg("scale")


def _eager_attention(match: Match) -> list[Value]:
    masks = map(match.node.arg, ("bias", "second_bias", "hidden", "fill"))
    return _attend(match, EAGER_ATTENTIONS, _scale(match), *masks)


def _window_attention(match: Match) -> list[Value]:
    node = match.node
    mask = match.build.inline(_mask_by_window, *map(node.arg, ("query", "mask", "by_window", "shape")))
    return _attend(match, EAGER_ATTENTIONS, _scale(match), node.arg("bias"), mask, None, 0.0)


def _mask_by_window(query: Tensor, mask: Tensor, by_window: list[int], shape: list[int]) -> Tensor:
    """The mask of each window of each image, with the sizes that the scores must have.

    If the views are not those of window attention, it has too many axes, and the kernel declines it.
    """
    spread = mask.new_empty([0, 0, 0, 0, 0])
    if query.dim() == 4 and mask.dim() == 5 and len(by_window) == 5 and len(shape) == 4:
        batch, windows = query.size(0), by_window[1]
        heads, queries, keys = by_window[2], by_window[3], by_window[4]
        is_undone = shape[1] == heads and shape[2] == queries and shape[3] == keys
        is_given = windows > 0 and heads > 0 and queries > 0 and keys > 0
        if is_undone and is_given and mask.size(0) == 1 and mask.size(1) == windows and batch % windows == 0:
            if mask.size(2) == 1 and mask.size(3) == queries and mask.size(4) == keys:
                repeated = mask.expand(batch // windows, windows, 1, queries, keys)
                spread = repeated.reshape(batch, 1, queries, keys).expand(batch, heads, queries, keys)
    return spread


def _rotary(match: Match) -> list[Value]:
    x, *rest = match.node.inputs
    return _or_body(match, match.build.invoke(ROTARY, x, _AS_IT_IS, *rest))


def norm_settings(node: Node) -> dict[str, Any]:
    """The kernel's arguments for a layer norm or an RMS norm, apart from those for its input."""

    def given(name: str) -> Value:
        return node.arg(name) if node.has_arg(name) else Constant(None)

    shape, eps = (
        node.arg("normalized_shape" if node.has_arg("normalized_shape") else "shape"),
        node.arg("eps"),
    )
    return {
        "shape": Constant([]) if constant(shape) is None else shape,
        "weight": given("weight"),
        "bias": given("bias"),
        "eps": Constant(torch.finfo(torch.float32).eps) if node.const("eps") is None else eps,
        "is_centred": node.kind.endswith("layer_norm"),
    }


def _norm(match: Match) -> list[Value]:
    node = match.node
    residual = node.arg("residual") if node.has_arg("residual") else None
    keeps_sum = len(node.outputs) > 1 and bool(node.outputs[1].users)
    call = match.build.invoke(NORMALIZE, node.inputs[0], residual, **norm_settings(node), keeps_sum=keeps_sum)
    return _or_body(match, call, 2 if keeps_sum else 1)


def _gelu(match: Match) -> list[Value]:
    x = match.node.inputs[0]
    arguments = *schemas.operand(x), *schemas.activation(match.node), *schemas.output(None)
    is_float32 = match.build.op("aten::eq.int", match.build.op("prim::dtype", x), torch.float32)
    return match.or_fallback(is_float32, lambda taken: taken.build.op(schemas.op("activate"), *arguments))
