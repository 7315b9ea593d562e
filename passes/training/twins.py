"""Relates the ops of a simplified program to those of the trainable one that it was copied from."""

from collections.abc import Sequence

from ..analysis import effects
from ..ir import Node, Value, origins, signatures
from ..ops import kinds, table
from ..ops.definition import Op
from ..program import Program

_RESPELLED = kinds.aten("relu6 clamp clamp_min clip concat concatenate constant_pad_nd")
_CONVOLUTIONS = kinds.aten("_convolution convolution _convolution_mode")
# For products: the positions of the activation and of the weight, which is stored transposed.
_PRODUCTS = {"aten::matmul": (0, 1), "aten::mm": (0, 1), "aten::addmm": (1, 2)}


class Twins:
    def __init__(self, trainable: Program, simplified: Program) -> None:
        self._by_origin = {node.origin: node for node in trainable.walk()}
        self._order = {node: index for index, node in enumerate(self._by_origin.values())}
        self._survivors = {self._source(node) for node in simplified.walk()}

    def _source(self, node: Node) -> Node | None:
        return self._by_origin.get(origins.place(node.origin))

    def of(self, node: Node) -> Node | None:
        """The op that computes the same from the same operands, if there is one."""
        twin, op_def = self._source(node), table.lookup(node)
        if twin is None or op_def is None:
            return None
        kind = kinds.functional(twin.kind)
        if node.kind == "aten::linear" and kind in _PRODUCTS:
            # A constant on the left was turned into a linear layer between two transposes.
            return None if origins.is_part_of(node.inputs[0].node.origin, twin.origin) else twin
        if kind != node.kind and kind not in (_CONVOLUTIONS if op_def.weights else _RESPELLED):
            return None
        return twin if len(self.operands(twin, op_def)) == len(op_def.activations(node)) else None

    def purify(self, node: Node) -> Node:
        """The op's twin, which no longer works in place, as simplification has proved that it need not."""
        twin = self._source(node)
        assert twin is not None
        if (kind := kinds.functional(twin.kind)) != twin.kind:
            written = twin.inputs[0]
            # A block's end comes after its nodes, and the nodes added so far come before this one.
            later = [
                u for u in written.users if self._order.get(u, -1) > self._order[twin] or u is twin.block.end
            ]
            written.replace_uses(twin.output, later)
            twin.kind, twin.signature = kind, signatures.find(f"{kind}.{twin.overload}")
        return twin

    def absorbed(self, twin: Node) -> list[Node]:
        """The op, then the bias addition and batch norm that simplification folded into it."""
        chain = [twin]
        while chain[-1].outputs[0].is_tensor:
            users = effects.data_users(chain[-1].outputs[0])
            folded = [u for u in users if u in self._order and u not in self._survivors]
            folded = [u for u in folded if kinds.functional(u.kind) in ("aten::add", "aten::batch_norm")]
            if len(folded) != 1 or folded[0].block is not twin.block:
                break
            chain += folded
        return chain

    def weight(self, twin: Node) -> tuple[int, bool]:
        """The weight's position, and whether it is transposed."""
        return (_PRODUCTS[twin.kind][1], True) if twin.kind in _PRODUCTS else (1, False)

    def operands(self, twin: Node, op_def: Op) -> list[Value]:
        return [twin.inputs[_PRODUCTS[twin.kind][0]]] if twin.kind in _PRODUCTS else op_def.activations(twin)

    def set_operands(self, twin: Node, op_def: Op, values: Sequence[Value]) -> None:
        if twin.kind in _PRODUCTS:
            twin.set_input(_PRODUCTS[twin.kind][0], *values)
        else:
            op_def.set_activations(twin, values)
