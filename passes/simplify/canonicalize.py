"""Leaves one spelling of each op, so that later passes need know no other.

    aten::_convolution(%x, w, b, ..., transposed=False)    aten::conv2d(%x, w, b, ...)
    aten::conv2d(%x, w, b, padding="same")                 aten::conv2d(%x, w, b, padding=[1, 1])
    aten::addmm(b, %x, w), aten::matmul(%x, w) + b         aten::linear(%x, wT, b)
    aten::relu6(%x)                                        aten::hardtanh(%x, 0, 6)
    aten::relu_(%x)                                        aten::relu(%x)

A rule gives the replacement of a node, or of a pattern's root. Rules are applied until none fires.
"""

import torch

from ..analysis import effects
from ..ir import Builder, Constant, Node, Value, constant, types
from ..ir.patterns import Found, known, op, operand
from ..ir.rewrite_rules import RewriteRules
from ..ops import channel_axes, geometry, kinds, table
from ..ops.inference import same_dtype
from ..ops.traits import Trait
from ..program import Program
from .freeze import fold_constants
from .functionalize import functionalize

_RULES: RewriteRules[Builder, Value] = RewriteRules()


def respell_ops(program: Program) -> bool:
    """Apply the spelling rules, and make in-place ops pure, until neither finds more to do."""
    changed = False
    while True:
        respelled = [node for node in program.walk() if respell(node)]
        functionalized = functionalize(program)
        if not (respelled or functionalized):
            return changed
        fold_constants(program)
        changed = True


def respell(node: Node) -> bool:
    """Apply the first rule that fires on this node, if any does."""
    before = node.prev
    # A rule replaces only the first result.
    is_open = not any(further.users for further in node.outputs[1:])
    result = _RULES.apply(Builder(node), node) if is_open else None
    if result is not None:
        node.share_origin(before)
        node.replace_with(result, *node.outputs[1:])
    return result is not None


def _tensor(value: Value, rank: int) -> torch.Tensor | None:
    data = constant(value)
    is_float = isinstance(data, torch.Tensor) and data.is_floating_point()
    return data if is_float and data.dim() == rank else None


@_RULES.on("aten::_convolution", "aten::convolution")
def _generic_convolution(build: Builder, node: Node) -> Value | None:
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


@_RULES.on("aten::_convolution_mode", *kinds.CONVOLUTIONS)
def _string_padding(build: Builder, node: Node) -> Value | None:
    mode, weight, dilation = node.const("padding"), node.const("weight"), node.const("dilation")
    if mode not in ("same", "valid") or weight is ... or dilation is ...:
        return None
    axes, x = weight.dim() - 2, node.inputs[0]
    spans = zip(weight.shape[2:], geometry.for_each_axis(dilation, axes), strict=True)
    totals = [spacing * (size - 1) if mode == "same" else 0 for size, spacing in spans]
    if any(total % 2 for total in totals):
        x = build.op("aten::pad", x, [side for total in reversed(totals) for side in (0, total % 2)])
    rest = {name: node.arg(name) for name in ("weight", "bias", "stride", "dilation", "groups")}
    conv = build.invoke(f"aten::conv{axes}d", x, padding=[total // 2 for total in totals], **rest)
    conv.rank = axes + 2 if node.kind == "aten::_convolution_mode" else node.rank
    return conv.output


# The decomposed form of torch.export has these in place of ops whose arguments come in the same order.
_PUBLIC_OPS = {
    "aten::native_layer_norm": "aten::layer_norm",
    "aten::max_pool2d_with_indices": "aten::max_pool2d",
    "aten::max_pool3d_with_indices": "aten::max_pool3d",
    "aten::_adaptive_avg_pool2d": "aten::adaptive_avg_pool2d",
    "aten::_adaptive_avg_pool3d": "aten::adaptive_avg_pool3d",
    "aten::_embedding_bag": "aten::embedding_bag.padding_idx",
}


@_RULES.on(*_PUBLIC_OPS)
def _public_op(build: Builder, node: Node) -> Value | None:
    if node.overload:
        return None
    inputs = list(node.inputs)
    if node.kind == "aten::_embedding_bag":
        if (padding := node.const("padding_idx")) is ...:
            return None
        inputs[-1] = Constant(None if padding < 0 else padding)
    return build.invoke(_PUBLIC_OPS[node.kind], *inputs).outputs[0]


@_RULES.on("aten::_softmax", "aten::_log_softmax")
def _softmax(build: Builder, node: Node) -> Value | None:
    if node.overload or node.const("half_to_float") is not False:
        return None
    return build.op(f"{node.kind.replace('::_', '::')}.int", *node.inputs[:2])


@_RULES.on("aten::_native_batch_norm_legit_no_training")
def _batch_norm(build: Builder, node: Node) -> Value | None:
    return (
        None
        if node.overload
        else build.op("aten::batch_norm", *node.inputs[:5], False, *node.inputs[5:], True)
    )


@_RULES.on("aten::native_group_norm")
def _group_norm(build: Builder, node: Node) -> Value | None:
    if node.overload:
        return None
    return build.op("aten::group_norm", *map(node.arg, ("input", "group", "weight", "bias", "eps")))


@_RULES.on("aten::constant_pad_nd")
def _constant_pad(build: Builder, node: Node) -> Value | None:
    if node.const("value") != 0:
        return None
    return build.op("aten::pad", node.inputs[0], node.arg("pad"))


@_RULES.on("aten::matmul", "aten::mm")
def _matmul(build: Builder, node: Node) -> Value | None:
    if len(node.inputs) != 2:
        return None
    left, right = node.inputs
    if (weight := _tensor(right, 2)) is not None and not isinstance(left, Constant):
        return build.op("aten::linear", left, weight.t())
    if (weight := _tensor(left, 2)) is not None and not isinstance(right, Constant):
        rows = build.op("aten::neg.int", build.op("prim::min.int", build.op("aten::dim", right), 2))
        linear = build.op("aten::linear", build.op("aten::transpose.int", right, -1, rows), weight)
        # ``contiguous`` would leave odd strides on axes of size 1, and torch's convolutions crash on those.
        columns = build.op("aten::transpose.int", linear, -1, rows)
        return build.op("aten::clone", columns, memory_format=types.CONTIGUOUS)
    return None


@_RULES.on("aten::addmm")
def _addmm(build: Builder, node: Node) -> Value | None:
    weight = None if node.overload else _tensor(node.arg("mat2"), 2)
    if weight is None or (alpha := node.const("alpha")) is ... or node.const("beta") == 0:
        return None
    linear = build.invoke("aten::linear", node.arg("mat1"), (weight if alpha == 1 else weight * alpha).t())
    linear.rank = 2
    return build.op("aten::add.Tensor", linear.output, node.arg("self"), alpha=node.arg("beta"))


@_RULES.on("aten::linear")
def _variable_bias(build: Builder, node: Node) -> Value | None:
    """Split off a bias that varies or broadcasts as an add, because kernels pack their bias ahead."""
    bias = node.arg("bias")
    if node.overload or _tensor(node.arg("weight"), 2) is None or not bias.is_tensor:
        return None
    if isinstance(bias, Constant) and bias.data.shape == node.const("weight").shape[:1]:
        return None
    return build.op("aten::add.Tensor", build.op("aten::linear", *node.inputs[:2]), bias)


_LINEAR = op("aten::linear", operand("x"), known("weight"), None).named("linear")


@_RULES.matching(op("aten::add.Tensor", _LINEAR, known("bias")))
def _bias_after_linear(build: Builder, found: Found) -> Value | None:
    linear, weight, bias = found["linear"], _tensor(found["weight"], 2), _tensor(found["bias"], 1)
    if weight is None or bias is None or (len(bias), bias.dtype) != (len(weight), weight.dtype):
        return None
    if linear.users != [found.root] or linear.node.block is not found.root.block:
        return None
    linear.node.set_arg("bias", found["bias"])
    return linear


@_RULES.matching(op(("aten::add.Tensor", "aten::mul.Tensor"), operand("x"), known("number")))
def _scalar_operand(build: Builder, found: Found) -> Value | None:
    """The op on a number, in place of a 0-d tensor. Beside floats that have axes, the two act alike."""
    x, number = found["x"], found.const("number")
    is_number = isinstance(number, torch.Tensor) and number.dim() == 0 and not number.is_complex()
    if is_number and _acts_as_number(number, x) and effects.returns_fresh_tensors(x.node):
        return build.op(f"{found.root.kind}.Scalar", x, number.item())
    return None


def _acts_as_number(number: torch.Tensor | float, x: Value) -> bool:
    """Whether ``x`` is not 0-d, and this number or 0-d tensor cannot promote its dtype."""
    is_layer = channel_axes.is_plain_layer(x.node)
    if not (is_layer or table.has(x.node, Trait.NORM) or x.node.kind in kinds.POOLS):
        return False
    if x.node.kind == "aten::linear" and _tensor(x.node.arg("weight"), 2) is None:
        return False
    return not torch.as_tensor(number).is_floating_point() or _is_float(x)


def _is_float(x: Value) -> bool:
    """Whether a norm or a float weight proves ``x`` a float. Convolutions and pools take integers too."""
    while _passes_dtype_on(x.node):
        x = x.node.inputs[0]
    weight = x.node.const("weight") if table.has(x.node, Trait.WEIGHTED) else None
    return table.has(x.node, Trait.NORM) or (isinstance(weight, torch.Tensor) and weight.is_floating_point())


def _passes_dtype_on(node: Node) -> bool:
    """Whether a float operand gives a float result. A view may reinterpret the dtype."""
    op_def = table.describe(node)
    return op_def.has(Trait.ACTIVATION) or (
        op_def.dtype is same_dtype and not op_def.has(Trait.NORM | Trait.VIEW)
    )


@_RULES.on("aten::hardswish_", "aten::elu_")
def _activated_argument(build: Builder, node: Node) -> Value | None:
    """The pure op and a copy into the argument, so that it can be quantized and the caller sees the write."""
    x = node.inputs[0]
    if x.node.kind != "prim::Param" or x.node.block.owner is not None:
        return None
    return build.op("aten::copy_", x, build.op(kinds.functional(node.kind), *node.inputs))


@_RULES.on("aten::relu6")
def _relu6(build: Builder, node: Node) -> Value:
    return build.op("aten::hardtanh", node.inputs[0], 0.0, 6.0)


@_RULES.on("aten::clamp", "aten::clamp_min", "aten::clip")
def _clamp(build: Builder, node: Node) -> Value | None:
    """A ReLU for a clamp of floats at 0. A clamp of integers by float limits changes their dtype."""
    x, low = node.inputs[0], node.const("min")
    high = node.const("max") if node.has_arg("max") else None
    if node.overload or not types.is_number(node.arg("min").type) or low != 0 or high is not None:
        return None
    return build.op("aten::relu", x) if _acts_as_number(low, x) else None


@_RULES.on("aten::concat", "aten::concatenate")
def _concat(build: Builder, node: Node) -> Value | None:
    return None if node.overload else build.op("aten::cat", *node.inputs)


@_RULES.on("aten::quantize_per_tensor")
def _tensor_qparams(build: Builder, node: Node) -> Value | None:
    scale, zero_point = node.const("scale"), constant(node.inputs[2])
    if node.overload != "tensor_qparams" or scale is ... or zero_point is ...:
        return None
    return build.op(node.kind, node.inputs[0], float(scale), int(zero_point), node.arg("dtype"))
