"""The one matcher behind all fusion. It finds where a pattern holds, and whether its ops can run as one.

Three kinds of fusion use it: a kernel's epilogue, composite ops, and blocks of several layers.
It only finds them. The planner picks among what it finds.
"""

from collections.abc import Callable, Container, Iterator, Sequence

from ..analysis import effects, gradients
from ..analysis.aliasing import Aliases
from ..backend.fusions import HEAD, Tail, pattern_of
from ..backend.target import Candidate, Kernel
from ..ir import Node, Value
from ..ops import table
from ..program import Program
from ..quant.precision import Scheme
from ..quant.request import IN_FLOAT, Request
from ..reasons import Reason

# No epilogue ends further than this many ops from its head.
_MAX_EPILOGUE = 8


def is_unary(node: Node) -> bool:
    return sum(value.is_tensor for value in node.inputs) == 1


class Matcher:
    def __init__(self, program: Program) -> None:
        self.program, self.aliases = program, Aliases(program)
        self.differentiated = gradients.differentiated(program)
        self.order: dict[Node, float] = {node: index for index, node in enumerate(program.walk())}

    def in_order(self, nodes: Sequence[Node]) -> list[Node]:
        return sorted(nodes, key=self.order.__getitem__)

    def refusals(
        self, members: Sequence[Node], results: Container[Value], may_read_shapes: bool = False
    ) -> Iterator[Reason]:
        """Why these ops cannot run as one that gives only ``results``.

        With ``may_read_shapes``, other ops may ask for the shapes of the values between them.
        """
        for member in members:
            if member.block is not members[-1].block:
                yield Reason("{op} is outside the branch or loop that holds the rest", op=member.name)
            if effects.has_effects(member):
                yield Reason("{op} has side effects", op=member.name)
            if member in self.differentiated:
                yield gradients.REASON
            for value in member.outputs:
                users = effects.data_users(value) if may_read_shapes else value.users
                if value not in results and not set(users) <= set(members):
                    yield Reason("the result of {op} is used elsewhere too", op=member.name)

    def quantized_epilogues(
        self, head: Node, patterns: Sequence[Tail], taken: Container[Node]
    ) -> Iterator[list[Node]]:
        """The ops of each of ``patterns`` that follows ``head``. An op that stays float is never fused."""

        def may_join(node: Node) -> bool:
            request = self.program.requests.get(node.name)
            return node not in taken and (request is None or request.scheme is not Scheme.FLOAT)

        return self._epilogues(head, patterns, may_join)

    def float_epilogues(
        self, head: Node, kernel: Kernel, request: Request, taken: Container[Node] = ()
    ) -> Iterator[list[Node]]:
        """The same for ops that a kernel applies in float. Nothing is quantized between them."""

        def may_join(node: Node) -> bool:
            own = self.program.requests.get(node.name)
            return node not in taken and not (own and own.is_left_alone)

        for epilogue in self._epilogues(head, kernel.float_tails, may_join):
            # With a second operand the kernel runs later than its head would have.
            is_in_time = all(map(is_unary, epilogue)) or not self.aliases.is_written(head.inputs[0])
            if is_in_time and not kernel.refusal(Candidate(head, request, epilogue)):
                yield epilogue

    def dynamic_epilogues(self) -> dict[Node, Node]:
        """Each op that the planner is likely to fuse onto a dynamic layer, with that layer."""
        target, layers = self.program.target, dict[Node, Node]()
        for node in self.program.walk():
            request, op_def = self.program.requests.get(node.name, IN_FLOAT), table.lookup(node)
            if target and op_def and request.scheme is Scheme.DYNAMIC and not op_def.refusal(node):
                kernel = target.kernels.get((op_def.name, Scheme.DYNAMIC))
                if kernel and op_def.can_run_at(request.precision):
                    epilogue = next(self.float_epilogues(node, kernel, request, layers), ())
                    layers |= dict.fromkeys(epilogue, node)
        return layers

    def _epilogues(
        self, head: Node, patterns: Sequence[Tail], may_join: Callable[[Node], bool]
    ) -> Iterator[list[Node]]:
        ends = self._followers(head, may_join) if patterns else {}
        for pattern in patterns:
            for end, name in ends.items():
                if isinstance(pattern, tuple) and pattern[-1] != name:
                    continue
                found = next((x for x in pattern_of(pattern).find(end) if x[HEAD] is head.outputs[0]), None)
                if found is None or not all(node in ends for node in found.nodes):
                    continue
                ops = self.in_order(found.nodes)
                # An operand that the pattern leaves open must come from outside, unlike in `y + relu(y)`.
                if any(sum(x.node in (head, *ops) for x in op.inputs) > 1 for op in found.open_nodes()):
                    continue
                # With a second operand the kernel runs too late to be asked for the shapes in between.
                if not any(self.refusals([head, *ops], end.outputs, all(map(is_unary, ops)))):
                    yield ops
                    break

    def _followers(self, head: Node, may_join: Callable[[Node], bool]) -> dict[Node, str]:
        """The ops that an epilogue of ``head`` may be made of, with the names of their definitions."""
        found, frontier = dict[Node, str](), [head]
        for _ in range(_MAX_EPILOGUE):
            users = dict.fromkeys(user for node in frontier for user in node.outputs[0].users)
            new = [user for user in users if user not in found and may_join(user)]
            frontier = [user for user in new if (op_def := table.lookup(user)) and not op_def.weights]
            found |= {user: table.describe(user).name for user in frontier}
        return found
