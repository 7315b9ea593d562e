"""Relates the ops of a simplified program to those of the trainable one that it was copied from."""

from collections.abc import Sequence

from ..analysis import effects
from ..ir import Node, Value, origins, signatures
from ..ops import kinds, table
from ..ops.definition import Op
from ..program import Program

_RENAMED_OPS = kinds.aten("relu6 clamp clamp_min clip concat concatenate constant_pad_nd")
_CONVOLUTIONS = kinds.aten("_convolution convolution _convolution_mode")
# For matmuls: the positions of the activation and of the weight, which is stored transposed.
_MATMULS = {"aten::matmul": (0, 1), "aten::mm": (0, 1), "aten::addmm": (1, 2)}


class OpMapping:
    def __init__(self, trainable: Program, simplified: Program) -> None:
        self._by_origin = {node.origin: node for node in trainable.walk()}
        self._order = {node: index for index, node in enumerate(self._by_origin.values())}
        self._survivors = {self._source(node) for node in simplified.walk()}

    def _source(self, node: Node) -> Node | None:
        return self._by_origin.get(origins.place(node.origin))

    def of(self, node: Node) -> Node | None:
        """The op that computes the same from the same operands, if there is one."""
        original, op_def = self._source(node), table.lookup(node)
        if original is None or op_def is None:
            return None
        kind = kinds.functional(original.kind)
        if node.kind == "aten::linear" and kind in _MATMULS:
            # A constant on the left was turned into a linear layer between two transposes.
            return None if origins.is_part_of(node.inputs[0].node.origin, original.origin) else original
        if kind != node.kind and kind not in (_CONVOLUTIONS if op_def.weights else _RENAMED_OPS):
            return None
        return original if len(self.operands(original, op_def)) == len(op_def.activations(node)) else None

    def out_of_place(self, node: Node) -> Node:
        """The op's original, rewritten to work out of place. Simplification has proved that this is safe."""
        original = self._source(node)
        assert original is not None
        if (kind := kinds.functional(original.kind)) != original.kind:
            written = original.inputs[0]
            # A block's end comes after its nodes, and the nodes added so far come before this one.
            place, end = self._order[original], original.block.end
            later = [user for user in written.users if self._order.get(user, -1) > place or user is end]
            written.replace_uses(original.output, later)
            original.kind, original.signature = kind, signatures.find(f"{kind}.{original.overload}")
        return original

    def absorbed(self, original: Node) -> list[Node]:
        """The op, then the bias addition and batch norm that simplification folded into it."""
        chain = [original]
        while chain[-1].outputs[0].is_tensor:
            users = effects.data_users(chain[-1].outputs[0])
            folded = [u for u in users if u in self._order and u not in self._survivors]
            folded = [u for u in folded if kinds.functional(u.kind) in ("aten::add", "aten::batch_norm")]
            if len(folded) != 1 or folded[0].block is not original.block:
                break
            chain += folded
        return chain

    def weight(self, original: Node) -> tuple[int, bool]:
        """The weight's position, and whether it is transposed."""
        return (_MATMULS[original.kind][1], True) if original.kind in _MATMULS else (1, False)

    def operands(self, original: Node, op_def: Op) -> list[Value]:
        if original.kind in _MATMULS:
            return [original.inputs[_MATMULS[original.kind][0]]]
        return op_def.activations(original)

    def set_operands(self, original: Node, op_def: Op, values: Sequence[Value]) -> None:
        if original.kind in _MATMULS:
            original.set_input(_MATMULS[original.kind][0], *values)
        else:
            op_def.set_activations(original, values)
