"""Tells torch's ops from those of targets and users, by namespace.

Targets declare theirs for the whole process, as a stored result is read with no target at hand.
"""

from collections.abc import Iterable

# For nodes that stand in for others while a pass runs.
PLACEHOLDERS = "placeholder"
# For ops that stand for several of torch's, and are decomposed before a module is built.
COMPOSITES = "composite"
TORCH = ("aten", "prim", "quantized")

_DECLARED: dict[str, None] = {}


def declare(namespaces: Iterable[str]) -> None:
    """Note that these namespaces hold a target's kernels."""
    _DECLARED.update(dict.fromkeys(namespaces))


def of(kind: str) -> str:
    return kind.partition("::")[0]


def is_declared(kind: str) -> bool:
    """Whether an op, or a bare namespace, is one of a target's own."""
    return of(kind) in _DECLARED


def is_kernel(kind: str) -> bool:
    """Whether an op is a quantized kernel, either torch's or a target's own."""
    return of(kind) == "quantized" or is_declared(kind)


def is_trusted(kind: str) -> bool:
    """Whether an op's schema can be taken to declare all that it writes and aliases."""
    return of(kind) in (*TORCH, COMPOSITES) or is_declared(kind)
