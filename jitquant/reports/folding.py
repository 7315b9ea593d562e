"""Lays out the ops of a large model on about one screen.

Ops with the same scheme, kernel and reason stand under one heading, and their names are folded::

    dynamic, 23 op(s): quantized::linear_dynamic
        layers.{0..11}.up:linear + gelu   layers.{0..6,8..11}.down:linear
    float, 1 op(s): its weight holds inf or NaN
        layers.7.down:linear
"""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ..passes.quant.plan import Decision
from . import braces, notable, reason_groups
from .text import printable

_WIDTH = 100
_INDENT = "    "
_GAP = "   "


def folded(ops: Sequence[Decision], totals: Iterable[str]) -> str:
    """The groups of ops, then the lines of ``totals``, and last how many ops were left out."""
    shown = notable.notable_ops(ops)
    groups = defaultdict(list)
    for op in shown:
        groups[_scheme(op), op.kernel, weight_notes(op), reason_groups.group_key(op.reason)].append(op)
    lines = []
    # What stays in float comes last, where a terminal leaves it in view.
    for group in sorted(groups.values(), key=lambda group: _scheme(group[0]) == "float"):
        lines += _wrapped(_heading(group)) + _packed(_patterns(group))
    lines.append("")
    for line in totals:
        lines += _wrapped(line)
    lines.append(
        f"Left out as minor: {len(ops) - len(shown)} of {len(ops)} ops. "
        "in_full(), or jitquant inspect --all, lists every op."
    )
    return "\n".join(lines).lstrip("\n")


def weight_notes(op: Decision) -> str:
    """What is unusual in how the op's weights are quantized."""
    notes = [str(op.weight_format)] if op.weight_format and op.weight_format.searched else []
    if op.precision.is_rotated:
        notes.append("smoothed and rotated" if op.rescaled else "rotated")
    return ", ".join(notes)


def _scheme(op: Decision) -> str:
    # The plan lists a merged layer as float, though its weights are in the other layer's kernel.
    return "merged" if op.merged_into else str(op.scheme)


def _heading(group: Sequence[Decision]) -> str:
    first = group[0]
    details = first.kernel, weight_notes(first), reason_groups.merged([op.reason for op in group])
    return f"{_scheme(first)}, {len(group)} op(s): {'; '.join(filter(None, details))}".removesuffix(": ")


def _patterns(group: Sequence[Decision]) -> list[str]:
    names_by_epilogue = defaultdict(list)
    for op in group:
        names_by_epilogue["".join(f" + {braces.op_of(name)}" for name in op.fused)].append(op.name)
    return [
        printable(pattern + epilogue)
        for epilogue, names in names_by_epilogue.items()
        for pattern in braces.patterns(names, _WIDTH - len(_INDENT + epilogue))
    ]


def _packed(patterns: Iterable[str]) -> list[str]:
    """Indented lines, each with as many whole patterns as fit."""
    lines: list[str] = []
    for pattern in patterns:
        if lines and len(lines[-1] + _GAP + pattern) <= _WIDTH:
            lines[-1] += _GAP + pattern
        else:
            lines.append(_INDENT + pattern)
    return lines


def _wrapped(line: str) -> list[str]:
    return textwrap.wrap(
        printable(line), _WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
