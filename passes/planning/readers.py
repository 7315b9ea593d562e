"""Finds the results that will be rounded to a fixed range whoever makes them."""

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
        return request is not None and request.precision is Precision.STATIC

    def is_between_layers(edge: Edge) -> bool:
        return not table.describe(edge.node).weights

    rounded = [layer.inputs[0] for layer in layers if is_static(layer)]
    unrounded = [value for layer in layers if not is_static(layer) for value in layer.inputs]
    unrounded += [value for method in program.methods.values() for value in method.body.results]
    return flow.before(rounded, is_between_layers) - flow.before(unrounded, is_between_layers)
