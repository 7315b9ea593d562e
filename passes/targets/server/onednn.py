"""Calls oneDNN's 8-bit convolution, which every kernel of this target is built on.

oneDNN is fast only when no zero point is involved, so all that is linear is folded into the
per-channel gain and the bias. With quantized input q and weight w, and output scale t and zero point u:

    y = s * sw * sum(w * (q - z)) + b
    y / t + u = (s * sw / t) * sum(w * q) + (b - s * sw * z * sum(w)) / t + u

A convolution that pads would pad with the integer 0 rather than z, so its input is padded beforehand.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...backend.match import Match, Operand
from ...backend.target import Trap
from ...ir import Builder, Node, Value, constant, types
from ...ir.types import CHANNELS_LAST
from ...quant.qparams import QMAX, QParams
from ...quant.weights import QuantizedWeight
from . import packed_weights
from .matmul import pointwise_weight

ACTIVATION_TAILS = (("relu",), ("clamp",), ("hardswish",), ("silu",))

_POST_OPS = {"aten::hardswish": "hardswish", "aten::silu": "swish"}


POST_OP_NEEDS_2D = Trap(
    "oneDNN fuses hardswish and SiLU only in 2-d",
    lambda op: op.node.kind != "aten::conv2d" and any(node.kind in _POST_OPS for node in op.tail),
)
ASYMMETRIC = Trap("oneDNN takes only symmetric, signed weights", lambda op: op.request.may_have_zero_points)


@dataclass(frozen=True)
class Filter:
    """A convolution as ``gain * sum(qweight * q) + bias`` per output channel."""

    qweight: torch.Tensor
    gain: torch.Tensor
    bias: torch.Tensor
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int = 1

    @classmethod
    def pointwise(
        cls, qweight: torch.Tensor, gain: torch.Tensor, bias: torch.Tensor, groups: int = 1
    ) -> "Filter":
        return cls(qweight[:, :, None, None], gain, bias, [1, 1], [0, 0], [1, 1], groups)

    @property
    def geometry(self) -> packed_weights.Geometry:
        return self.stride, self.padding, self.dilation, self.groups

    @property
    def is_pointwise(self) -> bool:
        return self.groups == 1 and self.qweight[0, 0].numel() == 1 and not any(self.padding)

    def on(self, operand: QParams) -> "Filter":
        """This filter with the operand's qparams folded in, so that it takes quantized values."""
        gain = self.gain * operand.scale
        sums = self.qweight.flatten(1).sum(1) if operand.zero_point else 0
        return replace(self, gain=gain, bias=self.bias - gain * operand.zero_point * sums)

    def on_dynamic(self, build: Builder, scale: Value, zero_point: Value) -> tuple[Value, Value]:
        """The gain and the bias that ``on`` gives, for qparams that are 0-d tensors at run time."""
        gain = build.op("aten::mul.Tensor", self.gain.float(), scale)
        shift = build.op("aten::mul.Tensor", self.qweight.flatten(1).sum(1).float(), zero_point)
        return gain, build.op("aten::addcmul", self.bias.float(), gain, shift, value=-1)


def parts_of(match: Match) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A layer's int8 weight, and its scale and bias per output channel in float64."""
    weight = match.weight(QuantizedWeight)
    channels = len(weight.levels)
    bias = torch.zeros(channels) if match.bias is None else match.bias.detach()
    return weight.levels, weight.scale.double().expand(channels), bias.double()


def packed(match: Match, x: Value, filter_: Filter, typical_shape: list[int] | None = None) -> Value:
    """The filter's weight, in a layout that suits ``x`` or is quickly made to."""
    build, packer, qweight = match.build, match.packer, filter_.qweight
    if not packed_weights.may_change_layout(qweight, filter_.groups):
        unit_scales = packer.once(("ones", len(qweight)), lambda: torch.ones(len(qweight)))
        arguments = (qweight, unit_scales, 1.0, 0, *filter_.geometry, typical_shape)
        return packer.pack(build, "onednn::qconv_prepack", *arguments, on_load=True)
    if filter_.is_pointwise:
        holder = packer.hold(build, packed_weights.Pointwise, qweight, filter_.geometry)
        return pointwise_weight(build, holder)
    holder = packer.hold(build, packed_weights.Windowed, qweight, filter_.geometry, typical_shape)
    return build.call_method(holder, "for_shape", [build.op("aten::size", x)], types.TENSOR)


@dataclass(frozen=True)
class OneDNN:
    """The kernel as one version of torch has it. ``post_ops`` are keyed by the number of spatial axes."""

    op: str
    post_ops: Mapping[int, tuple[str, ...]]

    def convolve(
        self,
        match: Match,
        x: Value,
        filter_: Filter,
        weight: Value,
        activation: Node | None = None,
        output: QParams | None = None,
        residual: Operand | None = None,
        dynamic_qparams: tuple[Value, Value] | None = None,
    ) -> Value:
        """Convolve ``x``, add ``residual``, then ``activation``. No ``output`` means floats.

        The qparams of ``x`` are folded into the filter already, or else given as ``dynamic_qparams``.
        """
        post_op, limits, requantization = "none", list[float](), (1.0, 0)
        if activation is not None and activation.kind in _POST_OPS:
            post_op = _POST_OPS[activation.kind]
            requantization = (output.scale, output.zero_point) if output else requantization
        else:
            if residual is not None:
                offset = residual.qparams.scale * residual.qparams.zero_point
                filter_ = replace(filter_, bias=filter_.bias - offset)
            if output is not None:
                scale, zero_point = output.scale, output.zero_point
                filter_ = replace(filter_, gain=filter_.gain / scale, bias=filter_.bias / scale + zero_point)
            post_op, limits = _clamp(activation, output)

        build, channels = match.build, len(filter_.qweight)
        clamps_afterwards = post_op not in self.post_ops[len(filter_.stride)]
        if clamps_afterwards:
            post_op, limits = "none", []
        zero_points = match.packer.once(("zeros", channels), lambda: torch.zeros(channels, dtype=torch.int64))
        arguments = build.node("prim::ListConstruct", limits, [types.OPTIONAL_NUMBERS]).output
        static = filter_.gain.float(), filter_.bias.float()
        gain, bias = filter_.on_dynamic(build, *dynamic_qparams) if dynamic_qparams else static
        operands = (x, 1.0, 0, weight, gain, zero_points)
        settings = (bias, *filter_.geometry, *requantization, None if output else torch.float32)
        if residual is None:
            y = build.op(self.op, *operands, *settings, post_op, arguments, "")
            if activation and clamps_afterwards:
                return build.op("aten::clamp_", y, *clamp_limits(activation, output))
            return y
        assert output is not None and post_op == "none"
        # The kernel overwrites the residual. ``reuse_residuals`` drops the copy where that is safe.
        accumulator = build.op("aten::clone", residual.value, memory_format=CHANNELS_LAST[4])
        summing = (residual.qparams.scale / output.scale, 0, "sum", 1.0, post_op, arguments, "")
        return build.op("onednn::qconv2d_pointwise.binary", *operands, accumulator, *settings, *summing)


_ON_IMAGES = ("none", "relu", "hardtanh", *_POST_OPS.values())
SINCE_2_8 = OneDNN("onednn::qconv_pointwise", {1: ("none", "relu"), 2: _ON_IMAGES, 3: ("none",)})
SINCE_2_7 = OneDNN("onednn::qconv2d_pointwise", {1: ("none",), 2: _ON_IMAGES, 3: ("none",)})


def clamp_limits(node: Node, output: QParams | None) -> tuple[Any, Any]:
    """The limits of a ReLU or a clamp, quantized if there is an ``output``. None means no limit."""
    low, high = (0.0, None) if node.kind == "aten::relu" else map(constant, node.inputs[1:])
    if low is not None and high is not None:
        low = min(low, high)
    if output is None:
        return low, high
    return _quantized_limit(low, output, no_op=0), _quantized_limit(high, output, no_op=QMAX)


def _quantized_limit(limit: float | None, output: QParams, no_op: int) -> int | None:
    """The quantized limit, or None if it is absent or at the ``no_op`` end of the range."""
    if limit is None:
        return None
    quantized = round(min(max(limit / output.scale + output.zero_point, 0), QMAX))
    return None if quantized == no_op else quantized


def _clamp(activation: Node | None, output: QParams | None) -> tuple[str, list[float]]:
    """The post-op and its limits. Converting to uint8 saturates, which is often clamping enough."""
    low, high = clamp_limits(activation, output) if activation else (None, None)
    if high is None and not low:
        return "none" if low is None else "relu", []
    widest = torch.finfo(torch.float32).max
    return "hardtanh", [-widest if low is None else float(low), widest if high is None else float(high)]
