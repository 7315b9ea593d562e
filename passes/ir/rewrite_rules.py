"""The one driver for local rules, which are indexed by the kind of op that they end in."""

from collections.abc import Callable
from typing import Generic, TypeVar

from .graph import Node
from .patterns import Found, Miss, Pattern

Context = TypeVar("Context")
Result = TypeVar("Result")
Subject = TypeVar("Subject")
Rule = Callable[[Context, Subject], Result | Miss | None]
Decorator = Callable[[Rule[Context, Subject, Result]], Rule[Context, Subject, Result]]


class RewriteRules(Generic[Context, Result]):
    """A rule takes a context, such as a Builder, and a node or what a pattern found.

    It gives a result if it fires. If not it changes nothing, and gives None or a ``Miss`` that says why.
    """

    def __init__(self) -> None:
        self._by_kind: dict[str, list[Rule[Context, Node, Result]]] = {}

    def on(self, *kinds: str) -> Decorator[Context, Node, Result]:
        """Decorates a rule for every node of these kinds."""

        def register(rule: Rule[Context, Node, Result]) -> Rule[Context, Node, Result]:
            for kind in kinds:
                self._by_kind.setdefault(kind, []).append(rule)
            return rule

        return register

    def matching(self, pattern: Pattern) -> Decorator[Context, Found, Result]:
        """Decorates a rule that is offered each way in which ``pattern`` holds, until it fires."""
        # A miss is reported if at least half of the pattern matched, and more than its root.
        min_ops = max(2, len(pattern.fewest_ops()) / 2)

        def register(rule: Rule[Context, Found, Result]) -> Rule[Context, Found, Result]:
            def attempt(context: Context, root: Node) -> Result | Miss | None:
                miss, refusals = Miss(), []
                for found in pattern.find(root, miss):
                    outcome = rule(context, found)
                    if isinstance(outcome, Miss):
                        refusals.append(outcome)
                    elif outcome is not None:
                        return outcome
                if refusals:
                    return max(refusals, key=lambda refusal: refusal.ops)
                return miss if miss.ops >= min_ops else None

            self.on(*pattern.root_kinds())(attempt)
            return rule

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
