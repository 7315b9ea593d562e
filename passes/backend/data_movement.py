"""Emitters for ops that only move quantized values, and so suit several targets."""

from ..ir import Value
from .match import Match


def cat_operands(match: Match) -> list[Value]:
    """The tensors to concatenate. Those of a ``stack`` first get its new axis."""
    if match.node.kind != "aten::stack":
        return [x.value for x in match.inputs]
    return [match.build.op("aten::unsqueeze", x.value, match.node.arg("dim")) for x in match.inputs]


def same_op(match: Match) -> list[Value]:
    """Emit the op itself, for one that torch also runs on quantized tensors."""
    twin = match.repeat(match.node, match.x)
    if twin.outputs[0].is_tensor:
        return twin.outputs
    (unpack,) = match.node.output.users
    return match.build.node(unpack.kind, twin.outputs, [value.type for value in unpack.outputs]).outputs


def pad_with_zero_point(match: Match) -> Value:
    return match.build.op("aten::constant_pad_nd", match.x, match.node.arg("pad"), match.output_args[1])
