"""Arithmetic, concatenation, activations and norms."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...backend.data_movement import cat_operands, same_op
from ...backend.match import Match
from ...backend.target import Candidate, Kernel, Trap
from ...ir import Value, constant, types
from ...quant.precision import Scheme
from . import strides
from .layers import relu_suffix

_QNNPACK_ADD_RATIOS = (2.0**-14, 2.0**8)


def kernels(engines: frozenset[str]) -> dict[tuple[str, Scheme], Kernel]:
    qnnpack = "qnnpack" in engines
    add_traps = [Trap("qnnpack cannot add tensors of such different scales", _scales_differ_widely)]
    lookup = partial(_lookup, qnnpack)
    by_name = {
        "add": Kernel("quantized::add", partial(_add, qnnpack), add_traps if qnnpack else []),
        "mul": Kernel("quantized::mul", _binary),
        "add_scalar": Kernel("quantized::add_scalar", _with_scalar),
        "mul_scalar": Kernel("quantized::mul_scalar", _with_scalar),
        "cat": Kernel("quantized::cat", _cat),
        "stack": Kernel("quantized::cat", _cat),
        "batch_norm": Kernel("quantized::batch_norm", _batch_norm),
        "layer_norm": Kernel("quantized::layer_norm", partial(_norm, ("normalized_shape",))),
        "group_norm": Kernel("quantized::group_norm", _group_norm),
        "instance_norm": Kernel("quantized::instance_norm", partial(_norm_by_channel, ())),
        "hardswish": Kernel("quantized::hardswish", partial(lookup, _hardswish)),
        "elu": Kernel("quantized::elu", _elu, [Trap("the kernel scales ELU differently", _is_scaled_elu)]),
        "sigmoid": Kernel("aten::sigmoid", partial(lookup, _unary)),
        "hardsigmoid": Kernel("aten::hardsigmoid", partial(lookup, _unary)),
        "tanh": Kernel("aten::tanh", partial(lookup, _unary)),
        # qnnpack's elementwise kernels need a batch axis.
        "relu": Kernel("aten::relu", lambda match: match.batched(int(qnnpack), partial(_unary, match))),
        "leaky_relu": Kernel("aten::leaky_relu", same_op),
        "clamp": Kernel("aten::hardtanh, aten::clamp", partial(_clamp, qnnpack)),
        "shape": Kernel("the same aten op", _shape_op),
        "order": Kernel("the same aten op", same_op),
    }
    return {(name, Scheme.STATIC): kernel for name, kernel in by_name.items()}


def _shape_op(match: Match) -> Value | list[Value]:
    if match.node.kind != "aten::channel_shuffle" or match.rank == 4:
        return same_op(match)
    is_image = match.build.op("aten::eq.int", match.build.op("aten::dim", match.x), 4)
    return match.guarded(is_image, lambda inner: _unary(inner, inner.x))


def _kernel_name(match: Match, suffix: str = "") -> str:
    return match.node.kind.replace("aten::", "quantized::") + suffix + relu_suffix(match)


def _scales_differ_widely(op: Candidate) -> bool:
    assert op.output is not None
    least, most = _QNNPACK_ADD_RATIOS
    return any(not least <= x.scale / op.output.scale < most for x in op.inputs)


def _add(qnnpack: bool, match: Match) -> Value:
    if not qnnpack or match.least_rank:
        return _binary(match)
    # qnnpack cannot add two 0-d tensors.
    build, operands = match.build, [operand.value for operand in match.inputs]
    vectors = [build.inline(_with_axis, x) for x in operands]
    total = build.op(_kernel_name(match), *vectors, *match.output_args)
    return build.inline(_without_added_axis, total, *operands)


def _with_axis(x: Tensor) -> Tensor:
    return x if x.dim() else x.unsqueeze(0)


def _without_added_axis(total: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return total if first.dim() + second.dim() else total.squeeze(0)


def _binary(match: Match) -> Value:
    operands = [operand.value for operand in match.inputs]
    # The kernel gives its result the shape and layout of its first operand, then resizes it.
    if match.shapes is not None and match.shapes.input_is_broadcast:
        expanded = match.build.op("aten::broadcast_tensors", operands[::-1])
        operands = match.build.node("prim::ListUnpack", [expanded], [types.TENSOR] * 2).outputs
    return match.build.op(_kernel_name(match), *operands, *match.output_args)


def _with_scalar(match: Match) -> Value:
    return match.build.op(_kernel_name(match, "_scalar"), match.x, match.node.arg("other"))


def _cat(match: Match) -> Value:
    op = f"quantized::cat{relu_suffix(match)}"
    return match.build.op(op, cat_operands(match), match.node.arg("dim"), *match.output_args)


def _batch_norm(match: Match) -> Value:
    weight, bias, mean, variance = map(match.node.const, ("weight", "bias", "running_mean", "running_var"))
    weight = torch.ones_like(mean) if weight is None else weight
    bias = torch.zeros_like(mean) if bias is None else bias
    statistics = (weight, bias, mean, variance, match.node.arg("eps"))
    return match.build.op(_kernel_name(match), match.x, *statistics, *match.output_args)


def _norm(settings: tuple[str, ...], match: Match) -> Value:
    arguments = map(match.node.arg, (*settings, "weight", "bias", "eps"))
    return match.build.op(_kernel_name(match), match.x, *arguments, *match.output_args)


def _norm_by_channel(settings: tuple[str, ...], match: Match) -> Value:
    # The kernel has a loop for channels-last images.
    if match.rank in (None, 4):
        match = match.on(strides.unambiguous(match, match.x))
    return _norm(settings, match)


def _group_norm(match: Match) -> Value:
    # The kernel needs an axis after the channels.
    if match.least_rank >= 3:
        return _norm_by_channel(("num_groups",), match)
    widened = match.on(match.build.inline(_with_positions, match.x))
    return match.build.op("aten::view_as", _norm_by_channel(("num_groups",), widened), match.x)


def _with_positions(x: Tensor) -> Tensor:
    return x if x.dim() > 2 else x.unsqueeze(2)


def _unary(match: Match, x: Value) -> Value:
    return match.repeat(match.node, x).output


def _hardswish(match: Match, x: Value) -> Value:
    return match.build.op("quantized::hardswish", x, *match.output_args)


def _is_scaled_elu(op: Candidate) -> bool:
    return bool(op.node.const("scale") != 1 or op.node.const("input_scale") != 1)


def _elu(match: Match) -> Value:
    return match.build.op("quantized::elu", match.x, *match.output_args, match.node.arg("alpha"))


def _lookup(qnnpack: bool, emit: Callable[[Match, Value], Value], match: Match) -> Value:
    # qnnpack's table lookups need a batch axis, and divide by its size.
    if not qnnpack:
        return emit(match, match.x)

    def unless_empty(x: Value) -> Value:
        return match.build.choose(
            match.build.op("aten::gt.int", match.build.op("aten::numel", x), 0),
            lambda build: emit(replace(match, build=build), x),
            lambda build: build.inline(_empty_like, x, *match.output_args),
        )

    return match.batched(1, unless_empty)


def _empty_like(x: Tensor, scale: float, zero_point: int) -> Tensor:
    return torch._empty_affine_quantized(x.size(), scale=scale, zero_point=zero_point, dtype=torch.quint8)


def _clamp_limits(match: Match) -> tuple[float, float]:
    """The op's limits, brought within the range of its result."""
    assert match.output is not None
    lowest, highest = match.output.limits
    low, high = map(constant, match.node.inputs[1:])
    low, high = lowest if low is None else low, highest if high is None else high
    return min(max(min(low, high), lowest), highest), min(max(high, lowest), highest)


def is_redundant_clamp(match: Match) -> bool:
    """Whether quantizing to the result's qparams already clamps as much as the op does."""
    assert match.output is not None
    (low, high), (lowest, highest) = _clamp_limits(match), match.output.limits
    return not match.request.from_qconfig and max(low - lowest, highest - high) <= match.output.scale / 2


def _clamp(qnnpack: bool, match: Match) -> Value:
    if is_redundant_clamp(match):
        return match.x
    node, build, (low, high) = match.node, match.build, _clamp_limits(match)
    if not qnnpack:
        return match.repeat(node, match.x, low, high).output

    def on_dense_memory(x: Value) -> Value:
        # qnnpack reads channels-last memory as if it were contiguous, so make the two agree.
        is_permuted = build.inline(_is_channels_last, x)
        dense = build.inline(_as_contiguous, x, is_permuted)
        return build.inline(_permuted_back, match.repeat(node, dense, low, high).output, is_permuted)

    return match.batched(1, on_dense_memory)


def _is_channels_last(x: Tensor) -> bool:
    return x.is_contiguous(memory_format=torch.channels_last)


def _as_contiguous(x: Tensor, is_permuted: bool) -> Tensor:
    return x.permute(0, 2, 3, 1) if is_permuted else x.contiguous()


def _permuted_back(x: Tensor, is_permuted: bool) -> Tensor:
    return x.permute(0, 3, 1, 2) if is_permuted else x
