"""The passes that choose each op's precision, where the user has not.

The analyses that they ask only report facts: that no fixed range holds a tensor, or that a kernel would be
slow. Afterwards, only the mixed-precision search raises a precision, and only the planner refuses one.
"""

from collections.abc import Iterable
from dataclasses import replace

from torch.jit import ScriptModule

from ..analysis import gradients
from ..analysis.flow import Flow
from ..ir import Node, Value
from ..layer_error import static_input_sqnr
from ..ops import channel_axes, table
from ..ops.definition import Op
from ..ops.traits import Trait
from ..planning.passes import target_of
from ..program import Program
from ..quant.precision import Precision, Scheme
from ..quant.request import Request
from ..quant.statistics import operand_key
from ..range_analysis import channels, growth, input_scale, joins, scores, singularities
from ..range_analysis.findings import Findings
from ..reasons import NO_REASON, Reason
from ..simplify.split_experts import is_expert
from . import cost_model, low_bits, without_data
from .candidates import can_run_per_sample
from .pixel_rows import can_take_rows

# A linear layer is static only if one range for all inputs leaves its input this SQNR, in decibels.
_STATIC_SQNR = 40.0


def initial_requests(program: Program, observer: ScriptModule | None) -> dict[str, Request]:
    """The lowest precision that each op can have. ``observer`` is None if there is no calibration data."""

    def lowest(op_def: Op) -> Request:
        if op_def.is_embedding:
            return Request(Precision.WEIGHT_ONLY)
        if observer is not None:
            return Request(Precision.STATIC, observer)
        if op_def.can_run_at(Precision.DYNAMIC):
            return Request(Precision.DYNAMIC)
        return Request(Precision.FLOAT, reason=Reason("it needs calibration data"))

    nodes = program.named_nodes()
    return {name: lowest(op_def) for name, node in nodes.items() if (op_def := table.lookup(node))}


def choose_schemes(program: Program) -> bool:
    """Pick static, dynamic or float for each op, from the graph and its statistics."""
    before = dict(program.requests)
    for conv, obstacle in without_data.convolutions(program):
        if obstacle:
            _set(program, conv, Precision.FLOAT, Reason.plain(f"it needs calibration data, as {obstacle}"))
        else:
            _set(program, conv, Precision.PER_SAMPLE, NO_REASON)
    for node, request in _with_requests(program.walk(), program):
        op_def = table.describe(node)
        if request.precision is Precision.PER_SAMPLE and not op_def.has(Trait.DYNAMIC_PER_SAMPLE):
            _set(program, node, Precision.PER_ROW)
        elif request.is_automatic and op_def.better_in_float and request.scheme is Scheme.STATIC:
            _set(program, node, Precision.FLOAT, Reason.plain(op_def.better_in_float))
        elif request.is_automatic and channel_axes.is_dynamic_linear(node) and not op_def.refusal(node):
            _choose_for_linear(node, request, program)
    return program.requests != before


def _choose_for_linear(layer: Node, request: Request, program: Program) -> None:
    # A dynamic layer is always per row. A batch may hold an outlier, which must not set the others' scale.
    if program.target is not None and program.target.takes_rows("linear", Scheme.DYNAMIC):
        _set(program, layer, Precision.PER_ROW)
    elif is_expert(layer):
        _set(program, layer, Precision.PER_ROW, Reason("calibration may have sent it too few rows"))
    elif program.statistics.shapes and layer.name not in program.statistics.shapes:
        _set(program, layer, Precision.PER_ROW, Reason("calibration never ran it"))
    elif (sqnr := static_input_sqnr(layer, program)) < _STATIC_SQNR:
        reason = Reason("one range for all inputs would leave only {:.0f} dB", (sqnr,))
        _set(program, layer, Precision.PER_ROW, reason)
    elif request.scheme is not Scheme.STATIC or not program.statistics.shapes:
        _set(program, layer, Precision.PER_ROW)


def protect_gradients(program: Program) -> bool:
    """Leave in float what the program differentiates, whatever was asked for it."""
    differentiated = _with_requests(gradients.differentiated(program), program)
    for node, _ in differentiated:
        _set(program, node, Precision.FLOAT, gradients.REASON)
    return bool(differentiated)


def protect_ranges(program: Program) -> bool:
    """Do not quantize what grows with the input, nears a singularity, or is small beside the rest."""
    flow = Flow(program)
    # This overrides qconfigs too, as it keeps a finite result from becoming infinite.
    changed = _protect(singularities.floors(program, flow), program, despite_qconfigs=True)
    for findings in (
        singularities.magnified_layers(program, flow),
        growth.growing_values(program),
        joins.mismatched_operands(program, flow),
        channels.uneven_channels(program, flow),
        scores.near_zero_sigmoids(program),
    ):
        changed |= _protect(findings, program)
    return changed


def keep_scores_apart(program: Program) -> bool:
    """Have each last layer that no activation follows give floats."""
    return _protect(scores.last_layers(program, Flow(program)), program)


def _protect(findings: Findings, program: Program, despite_qconfigs: bool = False) -> bool:
    before = dict(program.requests)
    for layer, request in _with_requests(findings.exact, program):
        if request.is_automatic and request.scheme is not Scheme.FLOAT:
            _set(program, layer, Precision.FLOAT, findings.exact[layer])
    for layer, request in _with_requests(findings.without_fixed_range, program):
        if request.is_automatic and request.precision is Precision.PER_SAMPLE:
            _set(program, layer, Precision.FLOAT, findings.without_fixed_range[layer])
        elif request.is_automatic:
            _raise_from_static(program, layer, findings.without_fixed_range[layer])
    for node, request in _with_requests(findings.float_results, program):
        if despite_qconfigs or not request.from_qconfig:
            reason = _keep_result_in_float(program, node, findings.float_results[node])
            if table.has(node, Trait.LAYER) and not _static_kernel_gives_floats(node, program):
                _give_floats(program, node, reason)
    return program.requests != before


def _give_floats(program: Program, layer: Node, reason: Reason) -> None:
    """Raise a layer whose static kernel cannot give floats. One range may still hold its input."""
    request = program.requests[layer.name]
    if request.scheme is Scheme.STATIC and can_run_per_sample(layer, request, program):
        _set(program, layer, Precision.PER_SAMPLE, reason)
    else:
        _raise_from_static(program, layer, reason)


def _raise_from_static(program: Program, layer: Node, reason: Reason) -> None:
    if program.requests[layer.name].scheme is Scheme.STATIC:
        has_rows = channel_axes.is_dynamic_linear(layer) or can_take_rows(layer, program)
        _set(program, layer, Precision.PER_ROW if has_rows else Precision.FLOAT, reason)


def _static_kernel_gives_floats(layer: Node, program: Program) -> bool:
    if program.target is None or not program.target.has_kernels:
        return True
    # A transposed convolution is rewritten as an ordinary one.
    name = table.describe(layer).name if channel_axes.is_plain_layer(layer) else "conv"
    kernel = program.target.kernels.get((name, Scheme.STATIC))
    return kernel is not None and kernel.float_output


def protect_inputs(program: Program) -> bool:
    """Have the layers that read the model's input find its range at run time, or fall back to float.

    The input may be larger or smaller in use than in calibration. So may the inputs of the layers up to the
    first norm, which are protected too if that is cheap.
    """
    if program.target is None or not any(map(_is_automatic_static, program.requests.values())):
        return False
    flow = Flow(program)
    model_inputs = input_scale.input_values(program, flow)
    for value in model_inputs:
        if _is_automatic_static(program.requests.get(value.node.name)):
            _keep_result_in_float(program, value.node, Reason("a fixed range would clip the model's input"))
    first = _without_fixed_ranges(model_inputs, Reason("it reads the model's input"), program)
    _apply_requests(program, first)
    reason = Reason("its input grows with the model's")
    later = _without_fixed_ranges(input_scale.scaled_by_input(program, flow), reason, program)
    if later and program.settings.cost_margin and cost_model.is_affordable(later, program):
        _apply_requests(program, later)
    return True


def _is_automatic_static(request: Request | None) -> bool:
    return request is not None and request.is_automatic and request.precision is Precision.STATIC


def _without_fixed_ranges(values: set[Value], reason: Reason, program: Program) -> dict[Node, Request]:
    """New requests for the static layers that read these values."""
    requests: dict[Node, Request] = {}
    for layer, request in _with_requests(program.walk(), program):
        if not (
            table.has(layer, Trait.LAYER) and layer.inputs[0] in values and _is_automatic_static(request)
        ):
            continue
        if layer.name not in program.statistics.shapes or table.describe(layer).refusal(layer):
            continue
        if channel_axes.is_dynamic_linear(layer):
            requests[layer] = request.at(Precision.PER_ROW, reason)
        elif can_run_per_sample(layer, request, program):
            requests[layer] = request.at(Precision.PER_SAMPLE, reason)
        elif target_of(program).lowers:
            why = reason.within("", ", so it has a float path")
            requests[layer] = request.at(Precision.STATIC_WITH_FALLBACK, why)
        else:
            # The reference graph is exported to runtimes that take no such branch.
            requests[layer] = request.at(Precision.FLOAT, reason)
    return requests


def _apply_requests(program: Program, requests: dict[Node, Request]) -> None:
    for layer, request in requests.items():
        program.requests[layer.name], key = request, operand_key(layer.name, 0)
        seen, stats = program.ranges.get(key), program.statistics.channel_stats.get(key)
        if request.precision is Precision.STATIC_WITH_FALLBACK and seen and seen.finite and stats:
            # A range that clips would send usual samples to the fallback.
            program.ranges[key] = seen.with_limits(*stats.limits)


def apply_cost_model(program: Program) -> bool:
    """Leave in float the ops that 8 bits would slow down."""
    if program.target is None or not program.settings.cost_margin:
        return False
    before = dict(program.requests)
    slow = Reason.plain(f"the {program.target.name} target's kernel is slower than float at its shape")
    for node in cost_model.ops_with_slow_kernels(program):
        _set(program, node, Precision.FLOAT, slow)
    for layer in cost_model.layers_too_small(program):
        # A dynamic layer needs no conversions around it, so it may still gain.
        dynamic = program.requests[layer.name].at(Precision.PER_ROW)
        if channel_axes.is_dynamic_linear(layer) and cost_model.is_worthwhile(layer, dynamic, program):
            _set(program, layer, Precision.PER_ROW, Reason("that is faster at its size"))
        else:
            _set(program, layer, Precision.FLOAT, Reason("it is too small for 8 bits to be faster"))
    return program.requests != before


def rotate_rows(program: Program) -> bool:
    """Have layers and embeddings quantized after a Hadamard rotation, where the target's kernel can do that.

    On other targets a rotation costs a float matmul. It is used for the layers that calibration has not
    seen, as nothing else keeps a few outlier features from setting the scale of their whole row.
    """
    target, before = program.target, dict(program.requests)
    for node, request in _with_requests(program.walk(), program):
        op_def = table.describe(node)
        if target is None or request.from_qconfig or op_def.weights != ("weight",):
            continue
        if target.takes_rows(op_def.name, request.scheme):
            rotated = Precision.WEIGHT_ONLY_ROTATED if op_def.is_embedding else Precision.ROTATED
            program.requests[node.name] = target.adapted(op_def.name, request.at(rotated))
        elif request.is_automatic and request.precision is Precision.PER_ROW and not request.weight_format:
            if node.name not in program.statistics.shapes and channel_axes.is_dynamic_linear(node):
                _set(program, node, Precision.ROTATED)
    return program.requests != before


def narrow_weights(program: Program) -> bool:
    """Give automatic layers weights of ``weight_bits``, except the last layers and small embeddings."""
    if program.settings.weight_bits == 8:
        return False
    formats = low_bits.formats(program)
    for node, weight_format in formats.items():
        program.requests[node.name] = replace(program.requests[node.name], weight_format=weight_format)
    low_bits.keep_8_bits(low_bits.sensitive_ops(list(formats), program), program)
    return bool(formats)


def _with_requests(nodes: Iterable[Node], program: Program) -> list[tuple[Node, Request]]:
    return [(node, program.requests[node.name]) for node in nodes if node.name in program.requests]


def _set(program: Program, node: Node, precision: Precision, reason: Reason | None = None) -> None:
    program.requests[node.name] = program.requests[node.name].at(precision, reason)


def _keep_result_in_float(program: Program, node: Node, reason: Reason) -> Reason:
    """Have the op's result stay in float. The first reason for that is kept, and returned."""
    request = program.requests[node.name]
    program.requests[node.name] = replace(request, float_output=request.float_output or reason)
    return request.float_output or reason
