"""The names of the library's ops, and the groups of arguments that they have in common."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...backend import turbo_library
from ...backend.match import Match, Operand
from ...backend.target import Trap
from ...ir import Builder, Node, Value, constant
from ...ops import table
from ...quant.qparams import QParams

NAMESPACE = turbo_library.NAMESPACE
_NO_SCALE = 0.0

# The names of the op definitions that a kernel can apply to its result.
ACTIVATIONS = (
    *("relu", "clamp", "leaky_relu", "elu"),
    *("sigmoid", "hardsigmoid", "hardswish", "silu", "tanh", "gelu"),
)
ACTIVATION_TAILS = tuple((name,) for name in ACTIVATIONS)
# A layer can also add a residual, before or after its activation.
LAYER_TAILS = (
    *(("add", name) for name in ACTIVATIONS),
    *((name, "add") for name in ACTIVATIONS),
    ("add",),
    *ACTIVATION_TAILS,
)
# Beyond this many products, a sum may not fit 32 bits. It is the library's kMaxFilterSize.
LARGEST_FILTER = 65_000

SCALED_ELU = Trap("its ELU has a scale", lambda op: any(map(is_scaled_elu, (op.node, *op.tail))))
CAST_BEFORE_SUM = Trap(
    "its result is cast before the sum",
    lambda op: (
        any(node.kind == "aten::add" for node in op.tail) and op.node.const("weight").dtype != torch.float32
    ),
)
ASYMMETRIC = Trap(
    "the turbo kernels take only symmetric, signed weights", lambda op: op.request.may_have_zero_points
)


class Activation(NamedTuple):
    """The arguments ``activation``, ``alpha`` and ``beta``."""

    name: str = "none"
    alpha: float = 0.0
    beta: float = 0.0


def op(name: str) -> str:
    """The full name of one of the library's ops."""
    return f"{NAMESPACE}::{name}"


def operand(x: Operand | Value) -> tuple[Value, float, int]:
    """The arguments for a quantized tensor and its qparams, or for floats, whose qparams are ignored."""
    if isinstance(x, Value):
        return x, _NO_SCALE, 0
    return x.value, x.qparams.scale, x.qparams.zero_point


def output(qparams: QParams | None) -> tuple[float | None, int]:
    """The arguments that ask for a quantized result, or for floats if there are no ``qparams``."""
    return (None, 0) if qparams is None else (qparams.scale, qparams.zero_point)


def activation(*nodes: Node) -> Activation:
    """The arguments for the activation among these ops, of which there is at most one."""
    for node in nodes:
        op_def = table.lookup(node)
        if op_def is not None and op_def.name in ACTIVATIONS:
            return _with_settings(op_def.name, node)
    return Activation()


def epilogue(match: Match, nodes: list[Node]) -> tuple[object, ...]:
    """The arguments for the activation among ``nodes``, and for the qparams of the result."""
    return *activation(*nodes), *output(match.output)


def _with_settings(name: str, node: Node) -> Activation:
    if name == "clamp":
        low, high = map(constant, node.inputs[1:])
        high = math.inf if high is None else float(high)
        # Where the limits cross, torch gives the upper one.
        return Activation(name, -math.inf if low is None else min(float(low), high), high)
    if name == "leaky_relu":
        return Activation(name, float(node.const("negative_slope")))
    if name == "elu":
        return Activation(name, float(node.const("alpha")))
    if name == "gelu" and node.const("approximate") == "tanh":
        return Activation("gelu_tanh")
    return Activation(name)


def residual_of(match: Match) -> tuple[Node, Value] | None:
    """The sum in a layer's epilogue, and its other operand."""
    for before, node in zip([match.node, *match.tail], match.tail, strict=False):
        if node.kind == "aten::add":
            return node, node.inputs[1] if node.inputs[0] is before.output else node.inputs[0]
    return None


def with_residual(
    match: Match,
    call: Callable[[Builder, list[Node], Value | None], Value],
    fits: Callable[[Value], Value | None],
) -> Value:
    """``call(build, epilogue, residual)``, with torch adding any residual that the kernel cannot take.

    ``fits`` emits the run-time test of the residual, or gives None if it always passes.
    """
    found = residual_of(match)
    if found is None or (test := fits(found[1])) is None:
        return call(match.build, match.tail, found[1] if found else None)
    total, residual = found
    at = match.tail.index(total)
    before = [match.node, *match.tail][at].output

    def unfused(build: Builder) -> Value:
        y = call(build, match.tail[:at], None)
        y = build.op("aten::add.Tensor", *(y if x is before else x for x in total.inputs[:2]))
        for activation in match.tail[at + 1 :]:
            y = replace(match, build=build).repeat(activation, y).output
        return y

    return match.build.choose(test, lambda build: call(build, match.tail, residual), unfused)


def is_scaled_elu(node: Node) -> bool:
    return node.kind == "aten::elu" and (node.const("scale"), node.const("input_scale")) != (1, 1)


def packed(match: Match, qvalues: Tensor, scale: Tensor, bias: Tensor | None, groups: int = 1) -> Value:
    """A layer's packed weight, from int8 ``qvalues`` of shape (outputs, inputs of a group, *window).

    Layers that pass the very same tensors share one pack.
    """
    channels = len(qvalues)
    arguments = qvalues, scale.float().expand(channels), bias_or_zeros(match, bias, channels), groups
    return match.packer.pack(match.build, op("pack"), *arguments, unpack=op("unpack"))


def bias_or_zeros(match: Match, bias: Tensor | None, channels: int) -> Tensor:
    if bias is None:
        bias = match.packer.once(("zeros", channels), lambda: torch.zeros(channels))
    return bias.detach().float()


def quantize(build: Builder, x: Value, qparams: QParams) -> Value:
    return build.op(op("quantize"), x, qparams.scale, qparams.zero_point)


def dequantize(build: Builder, x: Value, qparams: QParams) -> Value:
    return build.op(op("dequantize"), x, qparams.scale, qparams.zero_point)
