"""How a target describes what it can fuse: the tails of a kernel, and blocks of several planned ops."""

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..ir import Node, Value
from ..ir.patterns import Found, Pattern, operand, reader
from ..ops import table
from ..quant.plan import Decision
from .match import Match

# The name, in a tail's pattern, of the result that the tail starts from.
HEAD = "head"
# The ops that a kernel applies to its result: a chain of entries of the op table, or a pattern.
Tail = tuple[str, ...] | Pattern


def then(x: Pattern, *entries: str) -> Pattern:
    """The result of an op that reads ``x``, and is one of these entries of the op table."""

    def is_listed(node: Node) -> bool:
        op_def = table.lookup(node)
        return op_def is not None and op_def.name in entries and not op_def.refusal(node)

    return reader(x, is_listed)


def chain(x: Pattern, entries: Sequence[str]) -> Pattern:
    """The result of these entries, one after the other."""
    return functools.reduce(then, entries, x)


@functools.cache
def pattern_of(tail: Tail) -> Pattern:
    return chain(operand(HEAD), tail) if isinstance(tail, tuple) else tail


class PlannedOp(NamedTuple):
    node: Node
    decision: Decision


@dataclass(frozen=True)
class FusedBlock:
    """Several ops, each with its own decision and tail, that a target runs as one kernel.

    The reference graph is that of the ops alone, so the kernel must compute the same.

    Attributes:
        pattern: Its ops. The tail that the plan gives the last one need not be spelled out.
        accepts: Whether the kernel takes the ops as they are planned. It is given them in program order, with
            what the pattern found and the values that are quantized.
        emit: Is given a ``Match`` for each member, and the pattern's operands by name. It returns each
            member's result, or None for one that stays inside the kernel.
        further_results: The names of values in between that the kernel gives too.
    """

    name: str
    pattern: Pattern
    accepts: Callable[[Sequence[PlannedOp], Found, Container[Value]], bool]
    emit: Callable[[Sequence[Match], Mapping[str, Value]], Sequence[Value | None]]
    further_results: Sequence[str] = ()
