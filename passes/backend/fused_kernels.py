"""Adds a fusion pattern to a kernel that exists."""

from collections.abc import Sequence
from dataclasses import replace

from ..ir import Node, Value
from ..ops import table
from .match import Match
from .target import Emitter, Kernel, Trap


def with_fusion(kernel: Kernel, tail: tuple[str, ...], emit: Emitter, traps: Sequence[Trap] = ()) -> Kernel:
    """A kernel that uses ``emit`` where the entries ``tail`` follow, unless one of ``traps`` applies."""

    def is_ours(followers: Sequence[Node]) -> bool:
        return tuple(entry.name for node in followers if (entry := table.lookup(node))) == tail

    def dispatch(match: Match) -> Value | Sequence[Value]:
        return emit(match) if is_ours(match.tail) else kernel.emit(match)

    def when_fused(trap: Trap) -> Trap:
        return Trap(trap.reason, lambda op: is_ours(op.tail) and trap.applies(op))

    return replace(
        kernel,
        emit=dispatch,
        traps=[*kernel.traps, *map(when_fused, traps)],
        tails=sorted([tail, *kernel.tails], key=len, reverse=True),
    )
