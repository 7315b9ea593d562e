"""Finds the scores that quantization would merge: a last layer's best, and a sigmoid's if all are low."""

from ..analysis.flow import Edge, Flow, is_differentiable
from ..ir import Node
from ..ops import kinds, table
from ..ops.traits import Trait
from ..program import Program
from ..quant.statistics import result_key
from ..reasons import Reason
from .findings import Findings, is_layer, only_moves

# Below this a sigmoid uses under 12 of its 256 quantized values.
_LOW_LOGIT = -3.0


def last_layers(program: Program, flow: Flow) -> Findings:
    """The layers that reach a result with no activation on the way, and the ops between.

    One that also feeds other layers counts only if its result is returned almost unchanged. So the branches
    of a residual stream, which all reach its end, do not.
    """
    results = [value for method in program.methods.values() for value in method.body.results]
    unactivated = flow.before(results, _is_plain)
    returned = flow.before(results, lambda edge: only_moves(edge) or table.has(edge.node, Trait.SUMMARIZES))
    inputs = [node.inputs[0] for node in program.walk() if _has_weights(node)]
    hidden = flow.before(inputs, is_differentiable)
    automatic = {name for name, request in program.requests.items() if not request.from_qconfig}
    candidates = returned | (unactivated - hidden)
    scores = [value for value in candidates if is_layer(value.node) and value.node.name in automatic]
    findings = Findings()
    findings.keep_in_float(
        flow.after(scores, _is_plain) & unactivated, "rounding its result would clip the model's best scores"
    )
    return findings


def near_zero_sigmoids(program: Program) -> Findings:
    """The sigmoids whose operand calibration only saw far below zero."""
    findings = Findings()
    for node in program.walk():
        if node.kind == "aten::sigmoid":
            stats = program.statistics.channel_stats.get(result_key(node.inputs[0].node.name))
            if stats is not None and stats.high.max() < _LOW_LOGIT:
                findings.float_results[node] = Reason("its results are too near zero for its fixed range")
    return findings


def _has_weights(node: Node) -> bool:
    op_def = table.lookup(node)
    return op_def is not None and bool(op_def.weights)


def _is_plain(edge: Edge) -> bool:
    return not _has_weights(edge.node) and not _is_activation(edge.node)


def _is_activation(node: Node) -> bool:
    """Whether the op may end a hidden layer. A softmax ends the last one, and ``clamp_min`` may be a ReLU."""
    op_def = table.describe_functional(node)
    if op_def.has(Trait.ACTIVATION | Trait.CURVE):
        return not op_def.has(Trait.SUMMARIZES)
    return kinds.functional(node.kind) == "aten::clamp_min"
