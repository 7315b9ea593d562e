"""Union-find."""

from collections.abc import Hashable, Iterable


class DisjointSets:
    """Keys in classes that only ever merge. A key starts in a class of its own when it is first named."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._parents

    def find(self, key: Hashable) -> Hashable:
        """The representative of the key's class."""
        parents = self._parents
        while (parent := parents.setdefault(key, key)) != key:
            # Halving the path keeps later searches short.
            parents[key] = parents[parent]
            key = parents[parent]
        return key

    def merge(self, keys: Iterable[Hashable]) -> None:
        roots = [self.find(key) for key in keys]
        for root in roots:
            self._parents[root] = roots[0]
