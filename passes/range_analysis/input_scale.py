"""Finds the values whose magnitude the caller controls, so that a calibrated range may not hold them."""

from ..analysis.flow import Edge, Flow, is_index
from ..ir import Node, Value
from ..ops import kinds, table
from ..ops.traits import Trait
from ..program import Program
from ..quant.precision import Scheme

_SOFTMAXES = kinds.aten("softmax log_softmax")


def arguments(program: Program) -> list[Value]:
    return [value for method in program.methods.values() for value in method.body.parameters]


def input_values(program: Program, flow: Flow) -> set[Value]:
    """The methods' arguments, and what float ops compute from them before any layer.

    A filter bank, such as an STFT, counts as such an op. An argument that only multiplies features is a mask,
    and the product is not among these values.
    """
    layers = {n for n in program.walk() if table.describe(n).weights and not _is_filter_bank(n, program)}
    outputs = [value for layer in layers for value in layer.outputs]
    features = flow.after(outputs, lambda edge: not _saturates(edge.node))

    def keeps_input(edge: Edge) -> bool:
        node = edge.node
        masks = kinds.functional(node.kind) == "aten::mul" and any(
            other is not edge.source and other in features for other in node.inputs
        )
        return not (masks or node in layers or _saturates(node) or is_index(edge.source, node))

    return flow.after(arguments(program), keeps_input)


def scaled_by_input(program: Program, flow: Flow) -> set[Value]:
    """The values that grow and shrink with the input: all up to the first norm or other bounded op."""

    def keeps_magnitude(edge: Edge) -> bool:
        return not (table.has(edge.node, Trait.BOUNDED) or is_index(edge.source, edge.node))

    return flow.after(input_values(program, flow), keeps_magnitude)


def _is_filter_bank(node: Node, program: Program) -> bool:
    """Whether the op is a layer with no bias that reads a waveform or stays in float."""
    if not table.has(node, Trait.LAYER) or node.const("bias") is not None or node.const("weight") is ...:
        return False
    request, weight = program.requests.get(node.name), node.const("weight")
    reads_waveform = node.kind == "aten::conv1d" and weight.shape[1] == node.const("groups") == 1
    return reads_waveform or (request is not None and request.scheme is Scheme.FLOAT)


def _saturates(node: Node) -> bool:
    return table.describe_functional(node).has(Trait.SATURATES) or node.kind in _SOFTMAXES
