"""What the analyses of this folder report, and the questions that they share."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ..analysis.flow import Edge
from ..ir import Node, Value
from ..ops import kinds, table

LAYERS = kinds.WEIGHTED - {"aten::embedding"}


@dataclass
class Findings:
    """Each table gives the reason for the ops in it.

    The result of an ``unrounded`` op must not be rounded. An ``unranged`` layer's input has no range
    that holds for every call, and an ``exact`` layer must not round its input or its weight at all.
    """

    unrounded: dict[Node, str] = field(default_factory=dict)
    unranged: dict[Node, str] = field(default_factory=dict)
    exact: dict[Node, str] = field(default_factory=dict)

    def keep_unrounded(self, values: Iterable[Value], reason: str) -> None:
        for value in values:
            self.unrounded.setdefault(value.node, reason)


def family(node: Node) -> str:
    """The name of the op's entry in the op table, or nothing."""
    entry = table.lookup(node)
    return entry.name if entry else ""


def only_moves(edge: Edge) -> bool:
    """Whether the op hands elements on as they are: a view, a copy, a container or a branch."""
    node = edge.node
    if node.kind.startswith("prim::") or family(node) in ("shape", "pad"):
        return True
    return node.kind in kinds.aten("to copy_ append extend insert _set_item __getitem__ flip roll")
