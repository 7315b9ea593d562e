"""What can be proved of the shapes of images, for every input: that two are equal, or that one is 1x1."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..ir import Node, Value
from ..ir.patterns import known, op, operand
from ..ops import geometry, table, unsupported
from ..ops.traits import Trait

_MAX_ANCESTORS = 32


@dataclass(frozen=True)
class _Shape:
    """An image's shape in terms of an ancestor's.

    The batch is the same, and each axis is ``(size + offset) // stride``. ``channels`` is None while they
    are the ancestor's.
    """

    channels: int | None = None
    axes: tuple[tuple[int, int], ...] = ((0, 1), (0, 1))

    def through(self, node: Node) -> "_Shape":
        """The same shape in terms of the input of ``node``, a convolution or a pool."""
        axes = [
            (2 * window.padding - window.span + (offset + 1) * window.stride, stride * window.stride)
            for (offset, stride), window in zip(self.axes, geometry.windows(node), strict=True)
        ]
        is_conv = node.kind == "aten::conv2d"
        channels = len(node.const("weight")) if is_conv and self.channels is None else self.channels
        return _Shape(channels, tuple(axes))


def same_shape(first: Value, second: Value) -> bool:
    """Whether two images have equal shapes for every input, going by a common ancestor."""
    known = dict(_ancestors(first))
    for ancestor, shape in _ancestors(second):
        if ancestor in known:
            shapes = {
                replace(s, channels=s.channels or _channels(ancestor)) for s in (shape, known[ancestor])
            }
            return len(shapes) == 1
    return False


def _ancestors(value: Value) -> Iterator[tuple[Value, _Shape]]:
    shape = _Shape()
    for _ in range(_MAX_ANCESTORS):
        yield value, shape
        node = value.node
        if _has_known_windows(node):
            shape, value = shape.through(node), node.inputs[0]
        elif _is_activation(node) or table.has(node, Trait.KEEPS_SHAPE) or _is_scalar_op(node):
            value = node.inputs[0]
        elif node.kind == "aten::mul" and shape.channels and (gated := _gated_input(node)) is not None:
            value = gated
        else:
            return


def _has_known_windows(node: Node) -> bool:
    if node.kind not in ("aten::conv2d", "aten::max_pool2d", "aten::avg_pool2d"):
        return False
    if unsupported.constant_settings(node) or table.describe(node).refusal(node):
        return False
    return not (node.has_arg("ceil_mode") and node.const("ceil_mode"))


def _is_scalar_op(node: Node) -> bool:
    return table.has(node, Trait.BROADCASTS) and node.overload == "Scalar"


def _gated_input(mul: Node) -> Value | None:
    """The x of ``x * gate``, where the gate is a 1x1 image computed from x's mean.

    The gate may broadcast an x of one channel, so a later convolution must fix the number of channels.
    """
    pairs = (mul.inputs, mul.inputs[::-1])
    return next((x for x, gate in pairs if pooled_from(gate) is x), None)


def _channels(value: Value) -> int | None:
    """An image's number of channels, from a convolution that takes it, or else from one that made it."""
    for user in value.users:
        if user.kind == "aten::conv2d" and user.inputs[0] is value and user.const("weight") is not ...:
            if user.const("groups") is not ... and user.block is value.node.block:
                return int(user.const("weight").shape[1] * user.const("groups"))
    return next((shape.channels for _, shape in _ancestors(value) if shape.channels), None)


def pooled_from(value: Value) -> Value | None:
    """The image whose global average this 1x1 image is computed from."""
    while True:
        node = value.node
        if node.kind == "aten::adaptive_avg_pool2d":
            return node.inputs[0] if node.const("output_size") == [1, 1] else None
        if node.kind == "aten::mean" and node.overload == "dim":
            is_global = node.const("dim") in ([2, 3], [-2, -1], [-1, -2]) and node.const("keepdim") is True
            return node.inputs[0] if is_global else None
        if _is_activation(node) or is_pointwise_convolution(node):
            value = node.inputs[0]
        elif (found := _LINEARIZED.first(value)) and found.const("sizes")[1:] == [1, 1]:
            value = found["image"]
        else:
            return None


def _is_activation(node: Node) -> bool:
    """Whether the op is an activation. A clamp between tensors is not, as it broadcasts."""
    return table.has(node, Trait.ACTIVATION) and node.overload != "Tensor"


# A 1x1 convolution of a 1x1 image, after it was rewritten as a linear layer.
_ROWS = op("aten::flatten", operand("image"), -3, -1)
_LINEARIZED = op("aten::unflatten", op("aten::linear", _ROWS, ...), -1, known("sizes"))


def is_pointwise_convolution(node: Node) -> bool:
    """Whether the op is a 1x1 convolution of images, with constant weights and no groups or padding."""
    op_def = table.lookup(node)
    if node.kind != "aten::conv2d" or op_def is None or op_def.refusal(node):
        return False
    return (
        node.const("weight").shape[2:] == (1, 1)
        and node.const("groups") == 1
        and not any(node.const("padding"))
    )
