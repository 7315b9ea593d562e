"""Finds the float ops that a dynamic kernel applies to its result before it stores that."""

from collections.abc import Container, Sequence

from ..analysis.aliasing import Aliases
from ..backend.target import Kernel
from ..ir import Node
from ..ops import table
from ..program import Program
from ..quant.request import Origin, Scheme
from .chains import is_unary


class FloatTails:
    """Nothing is rounded between such ops, so they need no request of their own."""

    def __init__(self, program: Program, aliases: Aliases, differentiated: Container[Node] = ()) -> None:
        self.program, self.aliases, self.differentiated = program, aliases, differentiated

    def longest(self, layer: Node, kernel: Kernel, taken: Container[Node] = ()) -> Sequence[Node]:
        """The most ops after a layer that may run as one with it."""
        for tail in kernel.float_tails(layer):
            if all(node not in taken and self._is_free(node) for node in tail) and self._is_unit(layer, tail):
                return tail
        return ()

    def foreseen(self) -> dict[Node, Node]:
        """Each op that the planner is likely to fuse onto a layer, with that layer."""
        target, layers = self.program.target, dict[Node, Node]()
        for node in self.program.walk():
            request, entry = self.program.requests.get(node.name), table.lookup(node)
            if target and entry and request and request.scheme is Scheme.DYNAMIC and not entry.refusal(node):
                kernel = target.kernels.get((entry.name, Scheme.DYNAMIC))
                if kernel and entry.can_run_at(request.precision):
                    layers |= dict.fromkeys(self.longest(node, kernel, layers), node)
        return layers

    def _is_free(self, node: Node) -> bool:
        request = self.program.requests.get(node.name)
        is_left_alone = request and request.origin is Origin.RULE and request.scheme is Scheme.FLOAT
        return not is_left_alone and node not in self.differentiated

    def _is_unit(self, layer: Node, tail: Sequence[Node]) -> bool:
        """Whether one call can stand for the ops. With a second operand it runs later than the layer."""
        group = [layer, *tail]
        if any(node.block is not layer.block for node in tail):
            return False
        if all(map(is_unary, tail)):
            return True
        is_private = all(user in group for node in group[:-1] for user in node.output.users)
        return is_private and not self.aliases.is_written(layer.inputs[0])
