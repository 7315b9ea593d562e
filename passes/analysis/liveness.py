"""Whether an op may overwrite a tensor, as nothing else needs it any more.

Both tests leave it to the caller to say which ops give tensors that are theirs to give away.
"""

from collections.abc import Callable

from ..ir import Constant, Node, Value
from ..ops import table
from ..ops.traits import Trait
from ..program import Program
from . import effects

NodeTest = Callable[[Node], bool]


class Liveness:
    """A snapshot of the order of a program's nodes. One that was added since counts as last."""

    def __init__(self, program: Program) -> None:
        self._order = {node: index for index, node in enumerate(program.walk())}

    def dies_at(self, value: Value, use: Node, only_reads: NodeTest = effects.returns_fresh_tensors) -> bool:
        """Whether every other user comes earlier, and ``only_reads``, so that it keeps no view.

        The value must be of the user's own block, or the next turn of a loop could read it again.
        """
        if isinstance(value, Constant) or value.node.block is not use.block:
            return False
        others = [user for user in effects.data_users(value) if user is not use]
        return all(only_reads(user) and self._place(user) < self._place(use) for user in others)

    def _place(self, node: Node) -> int:
        return self._order.get(node, len(self._order))


def can_overwrite(value: Value, user: Node, is_source: NodeTest) -> bool:
    """Whether the value's memory comes from a source, and has reached ``user`` by a single path."""
    while _is_private(value, user):
        maker = value.node
        if is_source(maker):
            return True
        if maker.kind == "prim::If" and len(maker.outputs) == 1:
            return all(can_overwrite(block.results[0], block.end, is_source) for block in maker.blocks)
        written = effects.written_inputs(maker)
        if not written and not _views_all(maker):
            return False
        value, user = (written or maker.inputs)[0], maker
    return False


def _is_private(value: Value, user: Node) -> bool:
    if isinstance(value, Constant):
        return False
    return effects.data_users(value) == [user] and value.node.block is user.block


def _views_all(node: Node) -> bool:
    """Whether the op is a view of each element of its operand, once.

    A new tensor would be dense, which other views are not, and what follows may rely on that.
    """
    return table.has(node, Trait.VIEW) and not table.has(node, Trait.SLICES) and node.kind != "aten::expand"
