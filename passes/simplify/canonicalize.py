"""Leaves one spelling of each op, so that later passes need know no other.

    aten::_convolution(%x, w, b, ..., transposed=False)    aten::conv2d(%x, w, b, ...)
    aten::conv2d(%x, w, b, padding="same")                 aten::conv2d(%x, w, b, padding=[1, 1])
    aten::addmm(b, %x, w), aten::matmul(%x, w) + b         aten::linear(%x, wT, b)
    aten::relu6(%x)                                        aten::hardtanh(%x, 0, 6)
    aten::relu_(%x)                                        aten::relu(%x)

A rule is a function from a node to its replacement. Rules are applied until none fires.
"""

from collections.abc import Callable

import torch

from ..analysis import effects
from ..ir import Builder, Constant, Node, Value, constant, types
from ..ops import channel_axes, geometry, kinds, table
from ..ops.inference import same_dtype
from ..ops.traits import Trait
from ..program import Program
from .freeze import fold_constants
from .functionalize import functionalize
from .open_attention import open_attention

Rule = Callable[[Node, Builder], Value | None]

_RULES: dict[str, list[Rule]] = {}


def rule(*node_kinds: str) -> Callable[[Rule], Rule]:
    """Register a function that returns a node's replacement, or None and builds nothing."""

    def register(function: Rule) -> Rule:
        for kind in node_kinds:
            _RULES.setdefault(kind, []).append(function)
        return function

    return register


def spell_out_attention(program: Program) -> bool:
    """Replace torch's fused attention and encoder layers by the ops that they stand for."""
    changed = open_attention(program)
    if changed:
        fold_constants(program)
    return changed


def respell_ops(program: Program) -> bool:
    """Apply the spelling rules, and make in-place ops pure, until neither finds more to do."""
    changed = False
    while True:
        respelled = [node for node in program.walk() if _respell(node)]
        purified = functionalize(program)
        if not (respelled or purified):
            return changed
        fold_constants(program)
        changed = True


def _respell(node: Node) -> bool:
    for function in _RULES.get(node.kind, ()):
        before = node.prev
        if (result := function(node, Builder(node))) is not None:
            node.share_origin(before)
            node.replace_with(result)
            return True
    return False


def _tensor(value: Value, rank: int) -> torch.Tensor | None:
    data = constant(value)
    is_float = isinstance(data, torch.Tensor) and data.is_floating_point()
    return data if is_float and data.dim() == rank else None


@rule("aten::_convolution", "aten::convolution")
def _generic_convolution(node: Node, build: Builder) -> Value | None:
    weight, stride, transposed = node.const("weight"), node.const("stride"), node.const("transposed")
    if transposed is ... or (weight is ... and stride is ...):
        return None
    axes = len(stride) if weight is ... else weight.dim() - 2
    names = ["input", "weight", "bias", "stride", "padding", "dilation", "groups"]
    name = f"aten::conv{axes}d"
    if transposed:
        names.append("output_padding")
        name = f"aten::conv_transpose{axes}d" + (".input" if axes > 1 else "")
    conv = build.invoke(name, **{argument: node.arg(argument) for argument in names})
    conv.rank = axes + 2
    return conv.output


@rule("aten::_convolution_mode", *kinds.CONVOLUTIONS)
def _string_padding(node: Node, build: Builder) -> Value | None:
    mode, weight, dilation = node.const("padding"), node.const("weight"), node.const("dilation")
    if mode not in ("same", "valid") or weight is ... or dilation is ...:
        return None
    axes, x = weight.dim() - 2, node.inputs[0]
    spans = zip(weight.shape[2:], geometry.for_each_axis(dilation, axes), strict=True)
    totals = [step * (size - 1) if mode == "same" else 0 for size, step in spans]
    if any(total % 2 for total in totals):
        x = build.op("aten::pad", x, [side for total in reversed(totals) for side in (0, total % 2)])
    rest = {name: node.arg(name) for name in ("weight", "bias", "stride", "dilation", "groups")}
    conv = build.invoke(f"aten::conv{axes}d", x, padding=[total // 2 for total in totals], **rest)
    conv.rank = axes + 2 if node.kind == "aten::_convolution_mode" else node.rank
    return conv.output


@rule("aten::constant_pad_nd")
def _constant_pad(node: Node, build: Builder) -> Value | None:
    if node.const("value") != 0:
        return None
    return build.op("aten::pad", node.inputs[0], node.arg("pad"))


@rule("aten::matmul", "aten::mm")
def _matmul(node: Node, build: Builder) -> Value | None:
    if len(node.inputs) != 2:
        return None
    left, right = node.inputs
    if (weight := _tensor(right, 2)) is not None and not isinstance(left, Constant):
        return build.op("aten::linear", left, weight.t())
    if (weight := _tensor(left, 2)) is not None and not isinstance(right, Constant):
        rows = build.op("aten::neg.int", build.op("prim::min.int", build.op("aten::dim", right), 2))
        product = build.op("aten::linear", build.op("aten::transpose.int", right, -1, rows), weight)
        # ``contiguous`` would leave odd strides on axes of size 1, and torch's convolutions crash on those.
        columns = build.op("aten::transpose.int", product, -1, rows)
        return build.op("aten::clone", columns, memory_format=types.CONTIGUOUS)
    return None


@rule("aten::addmm")
def _addmm(node: Node, build: Builder) -> Value | None:
    weight = None if node.overload else _tensor(node.arg("mat2"), 2)
    if weight is None or (alpha := node.const("alpha")) is ... or node.const("beta") == 0:
        return None
    product = build.invoke("aten::linear", node.arg("mat1"), (weight if alpha == 1 else weight * alpha).t())
    product.rank = 2
    return build.op("aten::add.Tensor", product.output, node.arg("self"), alpha=node.arg("beta"))


@rule("aten::linear")
def _variable_bias(node: Node, build: Builder) -> Value | None:
    """Kernels pack the bias with the weight, so one that varies or broadcasts is added afterwards."""
    bias = node.arg("bias")
    if node.overload or _tensor(node.arg("weight"), 2) is None or not bias.is_tensor:
        return None
    if isinstance(bias, Constant) and bias.data.shape == node.const("weight").shape[:1]:
        return None
    return build.op("aten::add.Tensor", build.op("aten::linear", *node.inputs[:2]), bias)


@rule("aten::add")
def _bias_after_linear(node: Node, build: Builder) -> Value | None:
    if node.overload != "Tensor" or node.const("alpha") != 1:
        return None
    for product, other in (node.inputs[:2], node.inputs[1::-1]):
        linear, bias = product.made_by("aten::linear"), _tensor(other, 1)
        if linear is None or bias is None or linear.const("bias") is not None or product.users != [node]:
            continue
        weight = _tensor(linear.arg("weight"), 2)
        if weight is not None and (bias.shape[0], bias.dtype) == (weight.shape[0], weight.dtype):
            if linear.block is node.block:
                linear.set_arg("bias", other)
                return product
    return None


@rule("aten::add", "aten::mul")
def _scalar_operand(node: Node, build: Builder) -> Value | None:
    """A 0-d tensor acts as a number beside floats that have axes."""
    if node.overload != "Tensor":
        return None
    for x, other in (node.inputs[:2], node.inputs[1::-1]):
        data = constant(other)
        is_number = isinstance(data, torch.Tensor) and data.dim() == 0 and not data.is_complex()
        plain = node.kind == "aten::mul" or node.const("alpha") == 1
        if is_number and plain and _gives_way(data, x) and effects.returns_fresh_tensors(x.node):
            return build.op(f"{node.kind}.Scalar", x, data.item())
    return None


def _gives_way(number: torch.Tensor | float, x: Value) -> bool:
    """Whether ``x`` has axes, and keeps its dtype beside this number or 0-d tensor."""
    if not (
        channel_axes.is_plain_layer(x.node) or table.has(x.node, Trait.NORM) or x.node.kind in kinds.POOLS
    ):
        return False
    if x.node.kind == "aten::linear" and _tensor(x.node.arg("weight"), 2) is None:
        return False
    return not torch.as_tensor(number).is_floating_point() or _is_float(x)


def _is_float(x: Value) -> bool:
    """Whether a norm or a float weight proves it. Convolutions and pools take integers too."""
    while _passes_dtype_on(x.node):
        x = x.node.inputs[0]
    weight = x.node.const("weight") if table.has(x.node, Trait.WEIGHTED) else None
    return table.has(x.node, Trait.NORM) or (isinstance(weight, torch.Tensor) and weight.is_floating_point())


def _passes_dtype_on(node: Node) -> bool:
    """Whether a float operand gives a float result. A view may be told another dtype."""
    entry = table.describe(node)
    return entry.has(Trait.ACTIVATION) or (
        entry.dtype is same_dtype and not entry.has(Trait.NORM | Trait.VIEW)
    )


@rule("aten::hardswish_", "aten::elu_")
def _activated_argument(node: Node, build: Builder) -> Value | None:
    """A qconfig has these quantized wherever they are, and the caller must still see the write."""
    x = node.inputs[0]
    if x.node.kind != "prim::Param" or x.node.block.owner is not None:
        return None
    return build.op("aten::copy_", x, build.op(kinds.functional(node.kind), *node.inputs))


@rule("aten::relu6")
def _relu6(node: Node, build: Builder) -> Value:
    return build.op("aten::hardtanh", node.inputs[0], 0.0, 6.0)


@rule("aten::clamp", "aten::clamp_min", "aten::clip")
def _clamp(node: Node, build: Builder) -> Value | None:
    """Only where the input is a float, as a clamp of integers by float limits changes their dtype."""
    x, low = node.inputs[0], node.const("min")
    high = node.const("max") if node.has_arg("max") else None
    if node.overload or not types.is_number(node.arg("min").type) or low != 0 or high is not None:
        return None
    return build.op("aten::relu", x) if _gives_way(low, x) else None


@rule("aten::concat", "aten::concatenate")
def _concat(node: Node, build: Builder) -> Value | None:
    return None if node.overload else build.op("aten::cat", *node.inputs)


@rule("aten::quantize_per_tensor")
def _tensor_qparams(node: Node, build: Builder) -> Value | None:
    scale, zero_point = node.const("scale"), constant(node.inputs[2])
    if node.overload != "tensor_qparams" or scale is ... or zero_point is ...:
        return None
    return build.op(node.kind, node.inputs[0], float(scale), int(zero_point), node.arg("dtype"))
