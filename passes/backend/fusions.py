"""How a target describes what it can fuse: a kernel's epilogues (``tails``), and blocks of several ops."""

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..ir import Node, Value
from ..ir.patterns import Found, Pattern, operand, reader
from ..ops import table
from ..quant.plan import Decision
from .match import Match

# The operand of an epilogue's pattern that stands for the kernel's own result.
HEAD = "head"
# An epilogue, the ops that a kernel applies to its result: a chain of op definitions' names, or a pattern.
Tail = tuple[str, ...] | Pattern


def then(x: Pattern, *names: str) -> Pattern:
    """The result of an op that reads ``x``, and whose definition has one of these names."""

    def is_listed(node: Node) -> bool:
        op_def = table.lookup(node)
        return op_def is not None and op_def.name in names and not op_def.refusal(node)

    return reader(x, is_listed)


def chain(x: Pattern, names: Sequence[str]) -> Pattern:
    """The result of the named ops, one after the other."""
    return functools.reduce(then, names, x)


@functools.cache
def pattern_of(tail: Tail) -> Pattern:
    return chain(operand(HEAD), tail) if isinstance(tail, tuple) else tail


class PlannedOp(NamedTuple):
    node: Node
    decision: Decision


@dataclass(frozen=True)
class FusedBlock:
    """Several ops, each with its own decision and epilogue, that a target runs as one kernel.

    The reference graph is that of the ops alone, so the kernel must compute the same.

    Attributes:
        pattern: Its ops. The epilogue that the plan gives the last one may be left out.
        accepts: Whether the kernel takes the ops as they are planned. It is given them in program order, with
            what the pattern found and the values that are quantized.
        emit: Is given a ``Match`` for each member, and the pattern's operands by name. It returns each
            member's result, or None for one that stays inside the kernel.
        further_results: The names of intermediate values that the kernel also returns.
    """

    name: str
    pattern: Pattern
    accepts: Callable[[Sequence[PlannedOp], Found, Container[Value]], bool]
    emit: Callable[[Sequence[Match], Mapping[str, Value]], Sequence[Value | None]]
    further_results: Sequence[str] = ()
