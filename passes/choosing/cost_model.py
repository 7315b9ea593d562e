"""Estimates whether 8 bits make an op faster. Times are microseconds on one AVX2 core.

The figures here are those of float kernels and of memory. Each target has its own ``costs``.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator

from ..analysis.disjoint_sets import DisjointSets
from ..backend.costs import Convolution
from ..backend.target import Candidate, Target
from ..ir import Node
from ..ops import geometry, kinds, table, work
from ..ops.traits import Trait
from ..planning.passes import target_of
from ..planning.planner import make_plan
from ..program import Program
from ..quant.precision import Precision, Scheme
from ..quant.request import IN_FLOAT, Request
from ..quant.rotation import BLOCK
from ..quant.statistics import OpShapes

# What one core gets through in a microsecond.
_FLOAT_MACS = 35e3
_WEIGHT_BYTES = 12e3
_FLOAT_OUTPUTS = 1.2e3
_FLOAT_MULTIPLIES = 4e3

_ROTATION_CALL = 15.0
# The 8-bit form of Winograd's algorithm takes about this share of a direct layer's time.
_WINOGRAD_SHARE = 0.75
_FLOAT_LANES = 8
_ASSUMED_ROWS = 32
_ASSUMED_OUTPUTS = 2**17
# A kernel's work for each pixel outweighs two conversion calls from about here.
_MANY_PIXELS = 1000
# Protecting the layers behind the first may cost this fraction of all layers' time, or so many microseconds.
_AFFORDABLE_FRACTION = 0.03
_AFFORDABLE_TIME = 250.0
# A float fallback's input is dequantized, searched for both extremes, and quantized again.
_FALLBACK_PASSES = 4


def layers_too_small(program: Program) -> list[Node]:
    """The automatic layers of each quantized region that would be slower than float, with its conversions."""
    found = []
    for region, conversions in _regions(program):
        requests = {node: program.requests[node.name] for node in region}
        times = [_times(node, request, program) for node, request in requests.items()]
        in_float, in_int8 = map(sum, zip(*times, strict=True))
        is_slower = program.settings.cost_margin * (in_int8 + conversions) > in_float
        if is_slower and all(request.is_automatic for request in requests.values()):
            found += region
    return found


def time_under(layer: Node, request: Request, program: Program) -> float:
    """The time of one call of a convolution or a linear layer, or 0 for an op that is not priced."""
    if not _is_layer(layer):
        return 0.0
    in_float, quantized = _times(layer, request, program)
    return in_float if request.scheme is Scheme.FLOAT else quantized


def is_worthwhile(layer: Node, request: Request, program: Program) -> bool:
    """Whether a layer would beat float under a request that needs no conversions around it."""
    in_float = time_under(layer, IN_FLOAT, program)
    return program.settings.cost_margin * time_under(layer, request, program) < in_float


def is_affordable(requests: dict[Node, Request], program: Program) -> bool:
    """Whether these layers still beat float under new requests, and cost little more time and space."""
    if any(r.scheme is Scheme.FLOAT or not is_worthwhile(layer, r, program) for layer, r in requests.items()):
        return False
    nodes = [node for node in program.walk() if node.name in program.requests]
    stored_twice = [layer for layer, r in requests.items() if r.precision is Precision.STATIC_WITH_FALLBACK]
    if _weight_count(stored_twice) > _AFFORDABLE_FRACTION * _weight_count(nodes):
        return False
    current = {node: time_under(node, program.requests[node.name], program) for node in nodes}
    extra = sum(time_under(layer, request, program) - current[layer] for layer, request in requests.items())
    for layer in stored_twice:
        elements = math.prod(program.statistics.shapes[layer.name].input_shape)
        extra += _FALLBACK_PASSES * target_of(program).costs.to_convert(elements)
    return extra <= max(_AFFORDABLE_FRACTION * sum(current.values()), _AFFORDABLE_TIME)


def _weight_count(nodes: list[Node]) -> int:
    return sum(matrix.numel() for node in nodes for matrix in table.describe(node).matrices(node))


def ops_with_slow_kernels(program: Program) -> Iterator[Node]:
    """The automatic ops that lose more than converting their input and their result would cost."""
    target = target_of(program)
    for node in program.walk():
        request, shapes = program.requests.get(node.name), program.statistics.shapes.get(node.name)
        if request is None or shapes is None or not request.is_automatic:
            continue
        if request.scheme is Scheme.STATIC or request.precision is Precision.PER_SAMPLE:
            if _has_too_few_channels(node, shapes, target) or _is_slow_convolution(node, shapes, program):
                yield node


def _has_too_few_channels(node: Node, shapes: OpShapes, target: Target) -> bool:
    if node.kind not in target.costs.fewest_channels or len(shapes.shape) != 4 or not shapes.elements:
        return False
    channels = shapes.shape[1]
    pixels = shapes.elements // channels
    if node.kind == "aten::cat":
        if node.const("dim") not in (1, -3) or not node.inputs[0].made_by("prim::ListConstruct"):
            return False
        channels //= len(node.inputs[0].node.inputs)
    return pixels >= _MANY_PIXELS and channels < target.costs.fewest_channels[node.kind]


def _is_slow_convolution(node: Node, shapes: OpShapes, program: Program) -> bool:
    if node.kind not in kinds.CONVOLUTIONS or not _is_layer(node):
        return False
    conv, target = Convolution.of(node, shapes), target_of(program)
    if not target.costs.slow_path(conv):
        return False
    in_float, in_int8 = _times(node, program.requests[node.name], program)
    # The float kernel has slow cases too: it reorders its input, and works on whole vectors of outputs.
    inputs = math.prod(shapes.input_shape)
    in_float += inputs / _FLOAT_OUTPUTS
    if not conv.is_depthwise:
        in_float += conv.multiply_adds * (-conv.outputs % _FLOAT_LANES) / conv.outputs / _FLOAT_MACS
    conversions = target.costs.to_convert(inputs) + target.costs.to_convert(shapes.elements)
    return program.settings.cost_margin * in_int8 > in_float + conversions + target.call_time


def _is_layer(node: Node) -> bool:
    op_def = table.lookup(node)
    if op_def is None or op_def.float_call is None or op_def.refusal(node):
        return False
    return bool(node.const("weight").numel())


def _regions(program: Program) -> list[tuple[list[Node], float]]:
    """Layers that pass 8-bit tensors among them, and the time to quantize what enters each such group."""
    target = target_of(program)
    plan, regions = make_plan(program, target), DisjointSets()
    for decision in plan.quantized():
        regions.merge(filter(None, (decision.name, *decision.inputs, decision.output)))
    produced = {decision.output for decision in plan.quantized()}
    layers: dict[Hashable, list[Node]] = defaultdict(list)
    entering: dict[Hashable, dict[str, int]] = defaultdict(dict)
    for node in program.walk():
        request = program.requests.get(node.name)
        if request and request.scheme in (Scheme.STATIC, Scheme.DYNAMIC) and _is_layer(node):
            layers[regions.find(node.name)].append(node)
            shapes, keys = program.statistics.shapes.get(node.name), plan.decisions[node.name].inputs
            if shapes and keys and keys[0] not in produced:
                entering[regions.find(node.name)][keys[0]] = math.prod(shapes.input_shape)
    convert = target.costs.to_convert
    return [(nodes, sum(map(convert, entering[key].values()))) for key, nodes in layers.items()]


def _times(node: Node, request: Request, program: Program) -> tuple[float, float]:
    """A layer's time in float, and as the request would have it."""
    op_def, weight, target = table.describe(node), node.const("weight"), target_of(program)
    assert op_def.float_call is not None
    shapes, costs = program.statistics.shapes.get(node.name), target.costs
    if shapes is None and op_def.has(Trait.DYNAMIC_PER_SAMPLE) and not program.statistics.shapes:
        shapes = _assumed_shapes(node)
    macs = work.multiply_adds(node, shapes) if shapes else _ASSUMED_ROWS * weight.numel()
    outputs = shapes.elements if shapes and geometry.spatial_axes(node) else 0
    in_float = op_def.float_call + macs / _FLOAT_MACS + 4 * weight.numel() / _WEIGHT_BYTES
    if request.scheme is Scheme.FLOAT16:
        return in_float, costs.dynamic_call + macs / _FLOAT_MACS + 2 * weight.numel() / _WEIGHT_BYTES
    in_int8 = macs / costs.multiply_adds_per_microsecond + weight.numel() * request.bits / 8 / _WEIGHT_BYTES
    if request.precision is Precision.WINOGRAD:
        in_int8 *= _WINOGRAD_SHARE
    if shapes and request.precision is Precision.PER_SAMPLE:
        in_int8 += target.call_time + costs.to_quantize_samples(shapes)
    elif request.scheme is Scheme.DYNAMIC:
        is_per_row = request.precision.is_per_row and macs > weight.numel()
        in_int8 += target.call_time + costs.row_ranges if is_per_row else costs.dynamic_call
        in_int8 += macs / len(weight) / costs.conversions_per_microsecond
        if request.precision.is_rotated and not target.takes_rows(op_def.name, request.scheme):
            in_int8 += _ROTATION_CALL + macs / len(weight) * (BLOCK / _FLOAT_MACS + 1 / _FLOAT_MULTIPLIES)
    else:
        in_int8 += target.call_time
    in_float += outputs / _FLOAT_OUTPUTS
    if shapes and node.kind in kinds.CONVOLUTIONS:
        conv, own = Convolution.of(node, shapes), target.kernels.get(("conv", Scheme.FLOAT))
        in_int8 += costs.slow_path(conv)
        if costs.float_depthwise and own and not own.refusal(Candidate(node, IN_FLOAT)):
            in_float = target.call_time + costs.float_depthwise(conv)
    return in_float, in_int8 + outputs / costs.outputs_per_microsecond


def _assumed_shapes(conv: Node) -> OpShapes:
    """A call on one sample. Networks trade pixels for channels, so what is assumed is the result's size."""
    outputs, inputs = conv.const("weight").shape[:2]
    pixels = max(_ASSUMED_OUTPUTS // outputs, _ASSUMED_ROWS)
    read = pixels * math.prod(min(window.stride, window.size) for window in geometry.windows(conv))
    ones = (1,) * (geometry.spatial_axes(conv) - 1)
    shape, input_shape = (1, outputs, *ones, pixels), (1, inputs * conv.const("groups"), *ones, read)
    return OpShapes(None, range(len(shape), len(shape) + 1), shape, input_shape, False)
