"""Estimates whether 8 bits make a layer faster. Times are microseconds on one AVX2 core.

The figures need only be right to a factor of two: most layers gain or lose by far more.
"""

import math
from collections import defaultdict
from dataclasses import replace

from ..accuracy import factors
from ..accuracy.choose import static_sqnr
from ..ir import Node, Value
from ..ops import table, work
from ..program import Program
from ..targets.target import Target
from .evidence import operand_key
from .planner import make_plan
from .request import Request, Scheme

_FLOAT_MACS, _INT8_MACS = 35e3, 80e3
_WEIGHT_BYTES = 12e3
_FLOAT_OUTPUTS, _INT8_OUTPUTS, _CONVERSIONS = 1.2e3, 2.2e3, 1.8e3
_FLOAT_CALL = {"linear": 6.0, "conv": 20.0, "conv_transpose": 40.0}
_DYNAMIC_CALL, _ROW_RANGES, _CONVERSION_CALL = 20.0, 45.0, 10.0
_ASSUMED_ROWS = 32
_ONE_RANGE_SQNR = 32.0
_SMALL_MACS = 50e6


def apply_cost_model(program: Program) -> bool:
    """Leave in float the layers that 8 bits would slow down."""
    target, margin = program.target, program.options.cost_margin
    if target is None or not margin:
        return False
    changed = _drop_row_ranges(program)
    for region, conversions in _regions(program, target):
        requests = {node: program.requests[node.name] for node in region}
        times = [_times(node, request, program, target) for node, request in requests.items()]
        in_float, in_int8 = map(sum, zip(*times, strict=True))
        if margin * (in_int8 + conversions) > in_float and all(r.is_automatic for r in requests.values()):
            program.requests.update({node.name: _cheaper(node, program, target) for node in region})
            changed = True
    return changed


def _drop_row_ranges(program: Program) -> bool:
    """Ranging rows takes a dozen ops, which small layers feel. Spare those that smoothing makes even."""
    siblings: dict[Value, list[Node]] = defaultdict(list)
    for node in program.walk():
        request = program.requests.get(node.name)
        if request and request.is_automatic and request.per_row and request.scheme is Scheme.DYNAMIC:
            if operand_key(node.name, 0) in program.evidence.profiles:
                siblings[node.inputs[0]].append(node)
    changed, smooths = False, "smooth_activations" not in program.options.skipped
    for layers in siblings.values():
        if (
            sum(work.multiply_adds(node, program.evidence.runs.get(node.name)) for node in layers)
            < _SMALL_MACS
        ):
            factor = factors.smoothing(layers, program) if smooths else None
            if all((static_sqnr(node, program, factor) or 0) >= _ONE_RANGE_SQNR for node in layers):
                for node in layers:
                    program.requests[node.name] = replace(program.requests[node.name], per_row=False)
                changed = True
    return changed


def _cheaper(node: Node, program: Program, target: Target) -> Request:
    """One dynamic range for all rows has the least set-up, and will do for an even input."""
    request = program.requests[node.name]
    if node.kind == "aten::linear" and (static_sqnr(node, program) or 0) >= _ONE_RANGE_SQNR:
        dynamic = replace(request, scheme=Scheme.DYNAMIC, per_row=False, reason="that is faster at its size")
        in_float, in_int8 = _times(node, dynamic, program, target)
        if program.options.cost_margin * in_int8 < in_float:
            return dynamic
    return replace(request, scheme=Scheme.FLOAT, reason="it is too small for 8 bits to be faster")


def _regions(program: Program, target: Target) -> list[tuple[list[Node], float]]:
    """Layers that pass 8-bit tensors among them, and the time to quantize what enters each such group."""
    plan, parents = make_plan(program, target), dict[str, str]()

    def root(key: str) -> str:
        while (parent := parents.setdefault(key, key)) != key:
            parents[key] = key = parents[parent]
        return key

    for decision in plan.quantized():
        for site in filter(None, (*decision.inputs, decision.output)):
            parents[root(site)] = root(decision.name)
    made = {decision.output for decision in plan.quantized()}
    layers: dict[str, list[Node]] = defaultdict(list)
    entering: dict[str, dict[str, int]] = defaultdict(dict)
    for node in program.walk():
        request, entry = program.requests.get(node.name), table.lookup(node)
        if request is None or request.scheme not in (Scheme.STATIC, Scheme.DYNAMIC):
            continue
        is_layer = entry is not None and entry.name in _FLOAT_CALL and not entry.refusal(node)
        if is_layer and node.const("weight").numel():
            layers[root(node.name)].append(node)
            run, sites = program.evidence.runs.get(node.name), plan.decisions[node.name].inputs
            if run and sites and sites[0] not in made:
                entering[root(node.name)][sites[0]] = math.prod(run.input_shape)
    return [
        (nodes, sum(_CONVERSION_CALL + size / _CONVERSIONS for size in entering[key].values()))
        for key, nodes in layers.items()
    ]


def _times(node: Node, request: Request, program: Program, target: Target) -> tuple[float, float]:
    """In float, and in 8 bits."""
    entry, run = table.lookup(node), program.evidence.runs.get(node.name)
    assert entry is not None
    weight = node.const("weight")
    macs = work.multiply_adds(node, run) if run else _ASSUMED_ROWS * weight.numel()
    outputs = run.elements if run and entry.name != "linear" else 0
    in_float = _FLOAT_CALL[entry.name] + macs / _FLOAT_MACS + 4 * weight.numel() / _WEIGHT_BYTES
    in_int8 = _call_time(request, target) + macs / _INT8_MACS + weight.numel() / _WEIGHT_BYTES
    if request.scheme is Scheme.DYNAMIC:
        in_int8 += macs / len(weight) / _CONVERSIONS
    return in_float + outputs / _FLOAT_OUTPUTS, in_int8 + outputs / _INT8_OUTPUTS


def _call_time(request: Request, target: Target) -> float:
    if request.scheme is Scheme.STATIC:
        return target.call_time
    return target.call_time + _ROW_RANGES if request.per_row else _DYNAMIC_CALL
