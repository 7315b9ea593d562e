"""What the analyses of this folder report, and the predicates that they share."""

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

    An op in ``float_results`` must give floats. The input of a layer in ``without_fixed_range`` has no range
    that holds for every call. A layer in ``exact`` must quantize neither its input nor its weight.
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
    """Whether the op moves elements without changing them: a view, a copy, a container or a branch."""
    return edge.node.kind.startswith("prim::") or table.has(edge.node, Trait.MOVES)
