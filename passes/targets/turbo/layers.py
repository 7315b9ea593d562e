"""Static convolutions and linear layers, with their activation and residual."""

import math
from functools import partial

import torch
from torch import Tensor

from ...backend.match import Match
from ...backend.target import Candidate, Kernel, Trap
from ...ir import Node, Value
from ...ops import channel_axes, geometry, kinds
from ...quant import observer_traits
from ...quant.precision import Precision, Scheme
from ...quant.request import Request
from ...quant.weight_limits import Pairing
from ...quant.weights import QuantizedWeight
from . import schemas, winograd

# A group of one input and this many outputs runs on the GEMM kernel, not the depthwise one.
_MATRIX_OUTPUTS = 16


def kernels() -> dict[tuple[str, Scheme], Kernel]:
    traps = [schemas.ASYMMETRIC, schemas.SCALED_ELU, OVERFLOWS]
    layer = partial(
        Kernel, tails=schemas.LAYER_TAILS, float_output=True, mixes_operands=True, pairing=pairing
    )
    convolution = layer(
        schemas.op("convolution"), _convolution, traps, float_tails=schemas.LAYER_TAILS, has_winograd=True
    )
    return {
        ("conv", Scheme.STATIC): convolution,
        ("conv_transpose", Scheme.STATIC): convolution,
        ("linear", Scheme.STATIC): layer(
            schemas.op("linear"), _linear, traps, float_tails=schemas.ACTIVATION_TAILS
        ),
    }


def has_transposed_kernel(layer: Node, request: Request) -> bool:
    """Whether a transposed convolution is to stay one. An observer's scales are for the rewritten form."""
    return observer_traits.channel_axis(request.weight) is None


def _channels(layer: Node) -> tuple[int, int]:
    """The outputs and the inputs of one group."""
    first, second = layer.const("weight").shape[:2]
    if layer.kind in kinds.TRANSPOSED_CONVOLUTIONS:
        return second, first // geometry.groups(layer)
    return first // geometry.groups(layer), second


def is_pointwise(conv: Node) -> bool:
    """Whether each output pixel is one matrix times the same input pixel."""
    windows = geometry.windows(conv)
    return geometry.groups(conv) == 1 and all((x.size, x.stride, x.padding) == (1, 1, 0) for x in windows)


def pairing(layer: Node) -> Pairing:
    outputs, inputs = _channels(layer)
    is_depthwise = geometry.groups(layer) > 1 and inputs == 1 and outputs < _MATRIX_OUTPUTS
    window = layer.const("weight").shape[2:]
    has_rows = math.prod(window[:-1]) > 1
    return Pairing.ROWS if is_depthwise and has_rows else Pairing.FILTER


def _is_too_large(op: Candidate) -> bool:
    return bool(op.node.const("weight")[0, 0].numel() * _channels(op.node)[1] > schemas.LARGEST_FILTER)


OVERFLOWS = Trap("its sums could overflow 32 bits", _is_too_large)


def _linear(match: Match) -> Value:
    arguments = *schemas.operand(match.inputs[0]), packed(match), *post_ops(match)
    return match.build.op(schemas.op("linear"), *arguments)


def _convolution(match: Match) -> Value:
    x = schemas.operand(match.inputs[0])
    if match.request.precision is Precision.WINOGRAD:
        layer = winograd.packed(match), geometry.per_axis(match.node, "padding"), *post_ops(match)
        return match.build.op(schemas.op("winograd_convolution"), *x, *layer)
    conv = match.build.invoke(schemas.op("convolution"), *x, *convolution_arguments(match))
    conv.serves = match.node.name
    return conv.output


def convolution_arguments(match: Match) -> list[object]:
    """Those that follow the input."""
    node = match.node
    settings = [geometry.per_axis(node, name) for name in ("stride", "padding", "dilation")]
    output_padding = geometry.per_axis(node, "output_padding") if node.has_arg("output_padding") else None
    return [packed(match), *settings, output_padding, *post_ops(match)]


def post_ops(match: Match) -> list[object]:
    """The arguments for the activation, the result and the residual."""
    arguments = list(schemas.epilogue(match, match.tail))
    if residual := schemas.residual_of(match):
        arguments += [*schemas.operand(match.unconverted(residual[1])), match.tail[0].kind != "aten::add"]
    return arguments


def packed(match: Match) -> Value:
    node, weight = match.node, match.weight(QuantizedWeight)

    def by_output_channel() -> tuple[Tensor, Tensor]:
        if node.kind not in kinds.TRANSPOSED_CONVOLUTIONS:
            return weight.levels, weight.scale
        qvalues = channel_axes.by_output_channel(node, weight.levels)
        scale = weight.scale if weight.axis is None else weight.scale.repeat(geometry.groups(node))
        return qvalues.clone(memory_format=torch.contiguous_format), scale

    qvalues, scale = match.packer.once((weight, node.kind, geometry.groups(node)), by_output_channel)
    return schemas.packed(match, qvalues, scale, match.bias, geometry.groups(node))
