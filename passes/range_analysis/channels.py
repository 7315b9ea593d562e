"""Finds the layers whose input has uneven channels that no rescaling can even out.

``equalize_channels`` moves a channel's scale through a ReLU. It cannot move one through an activation such as
hardswish, through a split that separates outlier channels from small ones, or into a dynamic layer.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ..analysis.flow import Edge, Flow
from ..ir import Node, Value
from ..layer_error import ExpectedError, decibels
from ..ops import table
from ..ops.traits import Trait
from ..program import Program
from ..quant.precision import Precision, Scheme
from ..quant.request import Origin
from ..quant.statistics import operand_key, result_key
from ..reasons import Reason
from .findings import Findings, is_layer, only_moves

_MIN_SQNR = 25.0
_REASON = "its channels are too uneven for one range"


def uneven_channels(program: Program, flow: Flow) -> Findings:
    """The layers whose input is too uneven for one range, and the ops that produce that input."""
    findings = Findings()
    for node in program.walk():
        request = program.requests.get(node.name)
        if not is_layer(node) or request is None or request.from_qconfig:
            continue
        if request.origin is Origin.RULE and request.scheme is Scheme.STATIC:
            continue
        sources = flow.before(node.inputs[:1], _is_between_layers)
        is_dynamic = request.scheme is Scheme.DYNAMIC and request.precision is not Precision.PER_SAMPLE
        if not (is_dynamic or any(_stops_equalizing(value.node) for value in sources)):
            continue
        sqnr = _total_sqnr(node, program, operand_key(node.name, 0))
        if sqnr < _MIN_SQNR:
            template = "one range for its uneven input channels would leave only {:.0f} dB"
            findings.without_fixed_range[node] = Reason(template, (sqnr,))
            findings.keep_in_float([*sources, *_before_activations(sources)], _REASON)
        elif table.has(node.inputs[0].node, Trait.CURVE):
            activation = node.inputs[0].node
            # A channel far below zero widens the range before the activation, and not the one after it.
            if _total_sqnr(node, program, result_key(activation.inputs[0].node.name)) < _MIN_SQNR:
                findings.keep_in_float(sources, _REASON)
    return findings


def _before_activations(values: Iterable[Value]) -> list[Value]:
    """The inputs of the activation functions among these, which are as uneven as their outputs."""
    return [value.node.inputs[0] for value in values if table.has(value.node, Trait.ACTIVATION)]


def _is_between_layers(edge: Edge) -> bool:
    """Whether unevenness passes along the edge. A global average cancels the quantization noise."""
    return only_moves(edge) or table.has(edge.node, Trait.CURVE | Trait.KEEPS_UNEVEN_CHANNELS)


def _stops_equalizing(node: Node) -> bool:
    return table.has(node, Trait.CURVE | Trait.SLICES) or node.kind == "aten::mul"


def worst_output_sqnr(layer: Node, program: Program) -> float:
    """The SQNR of a layer's worst output channel if its input is quantized, in decibels."""
    return min(map(decibels, *_output_powers(layer, program, operand_key(layer.name, 0))), default=math.inf)


def _total_sqnr(layer: Node, program: Program, range_key: str) -> float:
    return decibels(*(powers.sum() for powers in _output_powers(layer, program, range_key)))


def _output_powers(layer: Node, program: Program, range_key: str) -> tuple[Tensor, Tensor]:
    """For each output channel, the variance that the input gives it, and that of quantizing to this range."""
    if (error := ExpectedError.of(layer, program)) is None:
        return torch.zeros(0), torch.zeros(0)
    stats, seen = error.stats, program.ranges.usable(range_key)
    # A channel that is nearly always zero is nearly always exact.
    noise = error.input_noise(seen.qparams.limits if seen else stats.limits).minimum(stats.power)
    return error.output_power(stats.variance.maximum(noise)), error.output_power(noise)
