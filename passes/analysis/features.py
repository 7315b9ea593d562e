"""Which tensors are proved to have the channels or the width that a layer gave them."""

from collections.abc import Iterable

from ..ir import Constant, Node, Value
from ..ops import geometry, kinds, table
from ..ops.inference import Features
from . import effects


def taken_by(layer: Node) -> Features | None:
    """What the input of a convolution or a linear layer must have."""
    shape = geometry.weight_shape(layer)
    if shape is None or len(shape) < 2:
        return None
    if layer.kind in kinds.TRANSPOSED_CONVOLUTIONS:
        return Features(shape[0], len(shape) - 2)
    groups = layer.const("groups") if layer.has_arg("groups") else 1
    return None if groups is ... else Features(shape[1] * groups, len(shape) - 2)


def prove_features(nodes: Iterable[Node]) -> dict[Node, Features]:
    """The features that each op's first operand has on every input, as far as earlier ops prove them."""
    proved: dict[Value, Features] = {}
    operands: dict[Node, Features] = {}

    def note(value: Value, features: Features | None) -> None:
        if features and not any(map(effects.may_reshape, value.users)):
            proved[value] = features

    for node in nodes:
        if not node.inputs or len(node.outputs) != 1:
            continue
        first = node.inputs[0]
        if first in proved:
            operands[node] = proved[first]
        elif node.kind in kinds.CONVOLUTIONS and not isinstance(first, Constant):
            # A convolution raises on other channels, so later ops in its block can rely on these.
            note(first, taken_by(node) if first.node.block is node.block else None)
        if rule := table.describe(node).features:
            note(node.output, rule(proved, node))
    return operands
