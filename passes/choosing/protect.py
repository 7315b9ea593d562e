"""Keeps out of 8 bits the tensors that one range cannot hold. ``hazards`` finds them.

A layer's scheme is changed in its request, so a recipe records it. Which results go unrounded is
noted in the evidence, for the planner, and is found anew when a recipe is replayed.
"""

from collections.abc import Iterable
from dataclasses import replace

from ..analysis import gradients
from ..analysis.flow import Flow
from ..hazards import channels, growth, parts, poles, scores
from ..hazards.findings import Findings
from ..ir import Node
from ..ops import channel_axes, table
from ..ops.traits import Trait
from ..program import Program
from ..quant.request import Request, Scheme
from .pixel_rows import can_take_rows


def protect_gradients(program: Program) -> bool:
    """Leave in float what the program differentiates, whatever was asked for it."""
    names = [node.name for node in gradients.differentiated(program) if node.name in program.requests]
    for name in names:
        program.requests[name] = replace(program.requests[name], scheme=Scheme.FLOAT, reason=gradients.REASON)
    return bool(names)


def protect_ranges(program: Program) -> bool:
    """Leave unrounded what grows with the input, nears a pole, or is faint beside the rest of its tensor."""
    flow = Flow(program)
    # Not even a qconfig asks for a finite result to become infinite.
    changed = _apply(poles.floors(program, flow), program, despite_qconfigs=True)
    for findings in (
        poles.magnified_layers(program, flow),
        growth.growing_values(program),
        parts.unequal_parts(program, flow),
        channels.uneven_channels(program, flow),
        scores.faint_sigmoids(program),
    ):
        changed |= _apply(findings, program)
    return changed


def keep_scores_apart(program: Program) -> bool:
    """Have each last layer that no activation follows give floats."""
    return _apply(scores.last_layers(program, Flow(program)), program)


def _apply(findings: Findings, program: Program, despite_qconfigs: bool = False) -> bool:
    requests, unrounded = program.requests, program.evidence.unrounded
    before = dict(requests), dict(unrounded)
    for node, request in _with_requests(findings.exact, program):
        if request.is_automatic and request.scheme is not Scheme.FLOAT:
            requests[node.name] = replace(request, scheme=Scheme.FLOAT, reason=findings.exact[node])
    for node, request in _with_requests(findings.unranged, program):
        if request.is_automatic and channel_axes.has_sample_ranges(node, request):
            requests[node.name] = replace(request, scheme=Scheme.FLOAT, reason=findings.unranged[node])
        elif request.is_automatic:
            requests[node.name] = _not_static(node, request, findings.unranged[node], program)
    for node, request in _with_requests(findings.unrounded, program):
        if despite_qconfigs or not request.literal:
            reason = unrounded.setdefault(node.name, findings.unrounded[node])
            if table.has(node, Trait.LAYER) and not _static_kernel_gives_floats(node, program):
                requests[node.name] = _not_static(node, request, reason, program)
    return before != (requests, unrounded)


def _with_requests(nodes: Iterable[Node], program: Program) -> list[tuple[Node, Request]]:
    return [(node, program.requests[node.name]) for node in nodes if node.name in program.requests]


def _not_static(layer: Node, request: Request, reason: str, program: Program) -> Request:
    if request.scheme is not Scheme.STATIC:
        return request
    if channel_axes.is_dynamic_linear(layer):
        return replace(request, scheme=Scheme.DYNAMIC, per_row=True, reason=reason)
    if can_take_rows(layer, program):
        return replace(request, scheme=Scheme.DYNAMIC, per_row=True, spares_convolutions=True, reason=reason)
    return replace(request, scheme=Scheme.FLOAT, reason=reason)


def _static_kernel_gives_floats(layer: Node, program: Program) -> bool:
    if program.target is None or not program.target.lowers:
        return True
    # A transposed convolution is rewritten as an ordinary one.
    name = table.describe(layer).name if channel_axes.is_plain_layer(layer) else "conv"
    kernel = program.target.kernels.get((name, Scheme.STATIC))
    return kernel is not None and kernel.float_output
