"""Keeps ranges from calibration away from the model's input, which may be louder or fainter in use."""

import math
from dataclasses import replace

from ..analysis.flow import Flow
from ..hazards import inputs
from ..ir import Node, Value
from ..ops import channel_axes, table
from ..ops.traits import Trait
from ..planning.passes import target_of
from ..program import Program
from ..quant.evidence import Evidence, operand_key
from ..quant.request import Request, Scheme
from .cost_model import is_worthwhile, time_under
from .settled import per_sample

_READS_INPUT = "it reads the model's input"
_HOLDS_INPUT = "a fixed range would clip the model's input"
_FOLLOWS_INPUT = "its input grows with the model's"

# The layers behind the first may cost this share of all layers' time, or else so many microseconds.
_AFFORDABLE_SHARE = 0.03
_AFFORDABLE_TIME = 250.0
# A float path's input is dequantized, searched for both extremes, and quantized again.
_FALLBACK_PASSES = 4


def protect_inputs(program: Program) -> bool:
    """Have the layers that read the model's input find its range at run time, or fall back to float.

    The layers behind them, up to the first norm, do so too if all of that is cheap.
    """
    if program.target is None or not any(map(_is_free, program.requests.values())):
        return False
    flow = Flow(program)
    given = inputs.input_values(program, flow)
    for value in given:
        if _is_free(program.requests.get(value.node.name)):
            program.evidence.unrounded.setdefault(value.node.name, _HOLDS_INPUT)
    _grant(_without_fixed_ranges(given, _READS_INPUT, program), program)
    later = _without_fixed_ranges(inputs.scaled_by_input(program, flow), _FOLLOWS_INPUT, program)
    if later and program.options.cost_margin and _is_affordable(later, program):
        _grant(later, program)
    return True


def _grant(requests: dict[Node, Request], program: Program) -> None:
    for layer, request in requests.items():
        program.requests[layer.name] = request
        if request.falls_back:
            _stop_clipping(layer, program.evidence)


def _is_free(request: Request | None) -> bool:
    """Whether the request is for a fixed range, and nobody has settled that."""
    if request is None or request.falls_back:
        return False
    return request.is_automatic and request.scheme is Scheme.STATIC


def _without_fixed_ranges(values: set[Value], reason: str, program: Program) -> dict[Node, Request]:
    """New requests for the static layers that read these values."""
    requests: dict[Node, Request] = {}
    for layer in program.walk():
        if not table.has(layer, Trait.LAYER) or layer.inputs[0] not in values:
            continue
        can_be_static = layer.name in program.evidence.runs and not table.describe(layer).refusal(layer)
        if can_be_static and _is_free(program.requests.get(layer.name)):
            request = replace(program.requests[layer.name], reason=reason)
            requests[layer] = _at_run_time(layer, request, program)
    return requests


def _at_run_time(layer: Node, request: Request, program: Program) -> Request:
    if channel_axes.is_dynamic_linear(layer):
        return replace(request, scheme=Scheme.DYNAMIC, per_row=True)
    if ranged := per_sample(layer, request, program):
        return ranged
    if target_of(program).lowers:
        return replace(request, falls_back=True, reason=f"{request.reason}, so it has a float path")
    # The reference graph is exported to runtimes that take no such branch.
    return replace(request, scheme=Scheme.FLOAT)


def _stop_clipping(layer: Node, evidence: Evidence) -> None:
    """Widen the range of a layer's input to the extremes, so that usual samples need no fallback."""
    key = operand_key(layer.name, 0)
    if (seen := evidence.observations.get(key)) and (profile := evidence.profiles.get(key)) and seen.finite:
        evidence.observations[key] = seen.with_range(*profile.limits)


def _is_affordable(requests: dict[Node, Request], program: Program) -> bool:
    """Whether all these layers still beat float, and cost little more time and room than they did."""
    if any(r.scheme is Scheme.FLOAT or not is_worthwhile(layer, r, program) for layer, r in requests.items()):
        return False
    nodes = [node for node in program.walk() if node.name in program.requests]
    stored_twice = [layer for layer, request in requests.items() if request.falls_back]
    if _weight_count(stored_twice) > _AFFORDABLE_SHARE * _weight_count(nodes):
        return False
    present = {node: time_under(node, program.requests[node.name], program) for node in nodes}
    extra = sum(time_under(layer, request, program) - present[layer] for layer, request in requests.items())
    for layer in stored_twice:
        elements = math.prod(program.evidence.runs[layer.name].input_shape)
        extra += _FALLBACK_PASSES * target_of(program).costs.to_convert(elements)
    return extra <= max(_AFFORDABLE_SHARE * sum(present.values()), _AFFORDABLE_TIME)


def _weight_count(nodes: list[Node]) -> int:
    return sum(matrix.numel() for node in nodes for matrix in table.describe(node).matrices(node))
