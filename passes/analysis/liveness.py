"""Whether an op may overwrite a tensor, as nothing else needs it any more.

In both tests the caller says which ops allocate results that are safe to overwrite.
"""

from collections.abc import Callable

from ..ir import Constant, Node, Value
from ..ops import table
from ..ops.traits import Trait
from ..program import Program
from . import effects

NodeTest = Callable[[Node], bool]


class Liveness:
    """A snapshot of the order of a program's nodes. A node that is added later counts as last."""

    def __init__(self, program: Program) -> None:
        self._order = {node: index for index, node in enumerate(program.walk())}

    def dies_at(self, value: Value, use: Node, only_reads: NodeTest = effects.returns_fresh_tensors) -> bool:
        """Whether every other user comes earlier, and passes ``only_reads``, so it keeps no view.

        The value must be defined in the user's block, or a loop's next iteration could read it again.
        """
        if isinstance(value, Constant) or value.node.block is not use.block:
            return False
        others = [user for user in effects.data_users(value) if user is not use]
        return all(only_reads(user) and self._place(user) < self._place(use) for user in others)

    def _place(self, node: Node) -> int:
        return self._order.get(node, len(self._order))


def can_overwrite(value: Value, user: Node, is_source: NodeTest) -> bool:
    """Whether the value's memory comes from an ``is_source`` op, and only ``user`` can still see it."""
    while not isinstance(value, Constant) and value.node.block is user.block:
        if effects.data_users(value) != [user]:
            return False
        producer = value.node
        if is_source(producer):
            return True
        if producer.kind == "prim::If" and len(producer.outputs) == 1:
            return all(can_overwrite(block.results[0], block.end, is_source) for block in producer.blocks)
        written = effects.written_inputs(producer)
        if not written and not _is_full_view(producer):
            return False
        value, user = (written or producer.inputs)[0], producer
    return False


def _is_full_view(node: Node) -> bool:
    """Whether the op is a view of each element of its operand, once.

    Other views are not dense, while later ops may rely on the dense result of an out-of-place op.
    """
    return table.has(node, Trait.VIEW) and not table.has(node, Trait.SLICES) and node.kind != "aten::expand"
