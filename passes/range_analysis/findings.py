"""What the analyses of this folder report, and the questions that they share."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ..analysis.flow import Edge
from ..ir import Node, Value
from ..ops import table
from ..ops.traits import Trait
from ..reasons import Reason


@dataclass
class Findings:
    """Each table gives the reason for the ops in it.

    The result of an ``float_results`` op must not be rounded. An ``without_fixed_range`` layer's input has no
    range that holds for every call, and an ``exact`` layer must not round its input or its weight at all.
    """

    float_results: dict[Node, Reason] = field(default_factory=dict)
    without_fixed_range: dict[Node, Reason] = field(default_factory=dict)
    exact: dict[Node, Reason] = field(default_factory=dict)

    def keep_in_float(self, values: Iterable[Value], reason: str) -> None:
        for value in values:
            self.float_results.setdefault(value.node, Reason(reason))


def is_layer(node: Node) -> bool:
    return table.has(node, Trait.LAYER)


def only_moves(edge: Edge) -> bool:
    """Whether the op hands elements on as they are: a view, a copy, a container or a branch."""
    return edge.node.kind.startswith("prim::") or table.has(edge.node, Trait.MOVES)
