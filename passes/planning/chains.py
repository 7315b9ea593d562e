"""Finds the ops that may be fused onto the end of another."""

from collections.abc import Container, Iterator, Mapping, Sequence

from ..analysis import effects
from ..ir import Node
from ..ops import table
from ..quant.request import Request, Scheme


def fusions(
    head: Node,
    tails: Sequence[tuple[str, ...]],
    requests: Mapping[str, Request],
    taken: Container[Node],
) -> Iterator[list[Node]]:
    """The ops of each of ``tails`` that follows ``head`` in the graph.

    The ops need not have equal requests. Only one whose request is for float splits a group.
    """
    for names in tails:
        chain = [head]
        for name in names:
            follower = _only_follower(chain[-1])
            entry = table.lookup(follower) if follower else None
            if follower is None or entry is None or entry.name != name or follower in taken:
                break
            request = requests.get(follower.name)
            if (request is not None and request.scheme is Scheme.FLOAT) or entry.refusal(follower):
                break
            chain.append(follower)
        else:
            if _can_run_as_one(chain):
                yield chain[1:]


def _only_follower(node: Node) -> Node | None:
    user = effects.only_data_user(node.outputs[0])
    if user is None or user.block is not node.block:
        return None
    return user if user.inputs.count(node.outputs[0]) == 1 else None


def is_unary(node: Node) -> bool:
    return sum(value.is_tensor for value in node.inputs) == 1


def _can_run_as_one(chain: Sequence[Node]) -> bool:
    """Whether it can be one kernel. With a second operand it runs too late to be asked for inner shapes."""
    return all(map(is_unary, chain[1:])) or all(len(node.outputs[0].users) == 1 for node in chain[:-1])
