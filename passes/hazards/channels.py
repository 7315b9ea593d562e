"""Finds the layers whose input has uneven channels that no rescaling can even out.

``equalize_channels`` moves a channel's scale through a ReLU, but not through a curve such as hardswish,
nor through a cut that gives the loud channels to one layer and the faint ones to another, nor into a
dynamic layer.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ..analysis.flow import Edge, Flow
from ..ir import Node, Value
from ..ops import channel_axes, table
from ..ops.traits import Trait
from ..program import Program
from ..quant.evidence import Evidence, operand_key, result_key
from ..quant.qparams import LEVELS
from ..quant.request import Scheme
from .findings import Findings, is_layer, only_moves

_LEAST_SQNR = 25.0
_REASON = "its channels are too uneven for one range"


def uneven_channels(program: Program, flow: Flow) -> Findings:
    """The layers whose input one range would starve, and the ops that make that input."""
    evidence, findings = program.evidence, Findings()
    for node in program.walk():
        request = program.requests.get(node.name)
        if not is_layer(node) or request is None or request.literal:
            continue
        if request.pinned and request.scheme is Scheme.STATIC:
            continue
        makers = flow.before(node.inputs[:1], _is_between_layers)
        is_dynamic = request.scheme is Scheme.DYNAMIC and not channel_axes.has_sample_ranges(node, request)
        if not (is_dynamic or any(_stops_equalizing(value.node) for value in makers)):
            continue
        sqnr = _total_sqnr(node, evidence, operand_key(node.name, 0))
        if sqnr < _LEAST_SQNR:
            reason = f"one range for its uneven input channels would leave only {sqnr:.0f} dB"
            findings.unranged[node] = reason
            findings.keep_unrounded([*makers, *_before_activations(makers)], _REASON)
        elif table.has(node.inputs[0].node, Trait.CURVE):
            curve = node.inputs[0].node
            # A channel that is far below zero widens the range before a curve, and not the one after it.
            if _total_sqnr(node, evidence, result_key(curve.inputs[0].node.name)) < _LEAST_SQNR:
                findings.keep_unrounded(makers, _REASON)
    return findings


def _before_activations(values: Iterable[Value]) -> list[Value]:
    """What the activations among these were given, which is as uneven as what they make of it."""
    return [value.node.inputs[0] for value in values if table.has(value.node, Trait.ACTIVATION)]


def _is_between_layers(edge: Edge) -> bool:
    """Whether unevenness passes along the edge. An average over a whole image averages the rounding away."""
    return only_moves(edge) or table.has(edge.node, Trait.CURVE | Trait.KEEPS_UNEVEN_CHANNELS)


def _stops_equalizing(node: Node) -> bool:
    return table.has(node, Trait.CURVE | Trait.CUTS) or node.kind == "aten::mul"


def worst_output_sqnr(layer: Node, evidence: Evidence) -> float:
    """What rounding a layer's input leaves of the output channel that suffers most, in decibels."""
    signals, noises = _output_powers(layer, evidence, operand_key(layer.name, 0))
    return min(map(_sqnr, signals, noises), default=math.inf)


def _total_sqnr(layer: Node, evidence: Evidence, range_key: str) -> float:
    signals, noises = _output_powers(layer, evidence, range_key)
    return _sqnr(signals.sum(), noises.sum())


def _sqnr(signal: Tensor, noise: Tensor) -> float:
    return 10 * math.log10(signal / noise) if noise > 0 and signal > 0 else math.inf


def _output_powers(layer: Node, evidence: Evidence, range_key: str) -> tuple[Tensor, Tensor]:
    """For each output channel, the variance that the input gives it, and that of rounding to this range."""
    profile, entry = evidence.profiles.get(operand_key(layer.name, 0)), table.lookup(layer)
    seen = evidence.observations.get(range_key)
    if profile is None or entry is None or entry.refusal(layer):
        return torch.zeros(0), torch.zeros(0)
    low, high = seen.qparams.limits if seen and seen.finite and seen.dtype else profile.limits
    # A channel that is nearly always zero is nearly always exact.
    noise = profile.power.clamp(max=((high - low) / LEVELS) ** 2 / 12)
    variance = (profile.power - profile.mean.square()).maximum(noise)
    weight = channel_axes.by_output_channel(layer).float()
    groups = len(variance) // weight.shape[1]
    energy = weight.square().reshape(groups, len(weight) // groups, weight.shape[1], -1).sum(3)
    return (energy @ variance.view(groups, -1, 1)).flatten(), (energy @ noise.view(groups, -1, 1)).flatten()
