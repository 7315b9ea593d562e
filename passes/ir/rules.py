"""The one driver for local rules, which are indexed by the kind of op that they end in."""

from collections.abc import Callable
from typing import Generic, TypeVar

from .graph import Node
from .patterns import Found, Miss, Pattern

Context = TypeVar("Context")
Result = TypeVar("Result")


class Rules(Generic[Context, Result]):
    """A rule takes a context, such as a Builder, and what was found.

    It gives a result if it fires. If not it changes nothing, and gives None or a ``Miss`` that says why.
    """

    def __init__(self) -> None:
        self._by_kind: dict[str, list[Callable[[Context, Node], Result | Miss | None]]] = {}

    def on(self, *kinds: str) -> Callable[[Callable[[Context, Node], Result | Miss | None]], None]:
        """Decorates a rule for every node of these kinds."""

        def register(rule: Callable[[Context, Node], Result | Miss | None]) -> None:
            for kind in kinds:
                self._by_kind.setdefault(kind, []).append(rule)

        return register

    def matching(
        self, pattern: Pattern
    ) -> Callable[[Callable[[Context, Found], Result | Miss | None]], None]:
        """Decorates a rule that is offered each way in which ``pattern`` holds, until it fires."""
        # A miss is worth telling of if half of the pattern was there, and more than its root.
        near = max(2, len(pattern.fewest_ops()) / 2)

        def register(rule: Callable[[Context, Found], Result | Miss | None]) -> None:
            @self.on(*pattern.root_kinds())
            def attempt(context: Context, root: Node) -> Result | Miss | None:
                miss, refusals = Miss(), []
                for found in pattern.find(root, miss):
                    outcome = rule(context, found)
                    if isinstance(outcome, Miss):
                        refusals.append(outcome)
                    elif outcome is not None:
                        return outcome
                if refusals:
                    return refusals[0]
                return miss if miss.ops >= near else None

        return register

    def apply(self, context: Context, node: Node, misses: list[Miss] | None = None) -> Result | None:
        """The result of the first rule that fires on ``node``. Those before it add to ``misses``."""
        for rule in self._by_kind.get(node.kind, ()):
            outcome = rule(context, node)
            if isinstance(outcome, Miss):
                if misses is not None:
                    misses.append(outcome)
            elif outcome is not None:
                return outcome
        return None
