"""Finds the results that may be logits. Only their softmax matters."""

from ..analysis.flow import Edge, Flow
from ..ir import Constant
from ..ops import channel_axes, kinds
from ..program import Program
from ..range_analysis.findings import only_moves

_SHIFTS = kinds.aten("add sub mul div")


def logit_widths(program: Program) -> frozenset[int]:
    """The widths of the linear layers whose results are returned as they are, or as log-probabilities."""
    results = [value for method in program.methods.values() for value in method.body.results]
    layers = [value.node for value in Flow(program).before(results, _keeps_logits)]
    weights = [layer.arg("weight") for layer in layers if channel_axes.is_linear(layer)]
    return frozenset(len(weight.data) for weight in weights if isinstance(weight, Constant))


def _keeps_logits(edge: Edge) -> bool:
    node = edge.node
    if node.kind in _SHIFTS:
        return isinstance(node.inputs[1], Constant)
    return only_moves(edge) or node.kind in ("aten::log_softmax", "aten::to")
