"""Finds the results that will be quantized to a fixed range, whichever op produces them."""

from ..analysis.flow import Edge, Flow
from ..ir import Node, Value
from ..ops import table
from ..program import Program
from ..quant.precision import Precision


def values_before_static_layers(program: Program) -> set[Value]:
    """The values whose next layers are all static with no float path, and that are not returned before."""
    flow = Flow(program)
    layers = [node for node in program.walk() if table.describe(node).weights]

    def is_static(layer: Node) -> bool:
        request = program.requests.get(layer.name)
        return request is not None and request.precision in (Precision.STATIC, Precision.WINOGRAD)

    def is_between_layers(edge: Edge) -> bool:
        return not table.describe(edge.node).weights

    static_inputs = [layer.inputs[0] for layer in layers if is_static(layer)]
    other_uses = [value for layer in layers if not is_static(layer) for value in layer.inputs]
    other_uses += [value for method in program.methods.values() for value in method.body.results]
    return flow.before(static_inputs, is_between_layers) - flow.before(other_uses, is_between_layers)
