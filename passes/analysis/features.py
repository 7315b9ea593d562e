"""Which tensors are proved to have the channels or the width that a layer gave them."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..ir import Constant, Node, Value
from ..ops import geometry, kinds
from . import effects

_KEEPS_SHAPE = (
    kinds.ACTIVATIONS
    | kinds.NORMS
    | kinds.aten("quantize_per_tensor dequantize contiguous clone detach dropout")
)


@dataclass(frozen=True)
class Features:
    """An axis of ``size`` features, then ``axes`` spatial ones, none of which is empty.

    With spatial axes, at most a batch axis comes first.
    """

    size: int
    axes: int = 0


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
            # Had the convolution refused its input, nothing later in that block would run.
            note(first, taken_by(node) if first.node.block is node.block else None)
        note(node.output, _of_result(node, proved))
    return operands


def _of_result(node: Node, proved: dict[Value, Features]) -> Features | None:
    if node.kind in kinds.CONVOLUTIONS or node.kind == "aten::linear":
        shape = geometry.weight_shape(node)
        return Features(shape[0], len(shape) - 2) if shape and len(shape) > 1 else None
    if node.kind == "aten::layer_norm" and isinstance(sizes := node.const("normalized_shape"), list):
        return Features(sizes[-1])
    first = proved.get(node.inputs[0])
    if first and node.kind in kinds.POOLS | kinds.UPSAMPLES:
        return first if first.axes == geometry.spatial_axes(node) else None
    if node.kind in kinds.BROADCASTING or node.kind == "aten::clamp":
        tensors = [x for x in node.inputs if x.is_tensor and not _is_scalar(x)]
        return first if all(proved.get(x) == first for x in tensors) else None
    return first if node.kind in _KEEPS_SHAPE else None


def _is_scalar(tensor: Value) -> bool:
    return isinstance(tensor, Constant) and tensor.data.dim() == 0
