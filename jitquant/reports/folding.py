"""Lays out the ops of a large model on about one screen.

Ops with the same scheme, kernel and reason stand under one heading, and their names are folded::

    dynamic, 23 op(s): quantized::linear_dynamic
        layers.{0..11}.up:linear + gelu   layers.{0..6,8..11}.down:linear
    float, 1 op(s): its weight holds inf or NaN
        layers.7.down:linear
"""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from ..passes.ir import namespaces
from ..passes.quant.plan import MERGED_INTO
from . import braces, plumbing, reasons
from .text import printable

if TYPE_CHECKING:
    from .explanation import ExplainedOp

_WIDTH = 100
_INDENT = "    "
_GAP = "   "


def folded(ops: Sequence[ExplainedOp], totals: Iterable[str]) -> str:
    """The groups of ops, then the lines of ``totals``, and last how many ops were left out."""
    shown = plumbing.without_plumbing(ops)
    names = {name for op in ops for name in (op.name, *op.fused)}
    groups = defaultdict(list)
    for op in shown:
        groups[_scheme(op), op.kernel, op.rounding, reasons.gist(_reason(op), names)].append(op)
    lines = []
    # What stays in float comes last, where a terminal leaves it in view.
    for group in sorted(groups.values(), key=lambda group: _scheme(group[0]) == "float"):
        lines += _wrapped(_heading(group)) + _packed(_patterns(group))
    lines.append("")
    for line in totals:
        lines += _wrapped(line)
    lines.append(
        f"Left out as plumbing: {len(ops) - len(shown)} of {len(ops)} ops. "
        "in_full(), or jitquant inspect --all, lists every op."
    )
    return "\n".join(lines).lstrip("\n")


def _scheme(op: ExplainedOp) -> str:
    # The plan calls what is left of a merged layer float, though its weights are in the other layer's kernel.
    return "merged" if plumbing.is_merged(op) else op.scheme


def _reason(op: ExplainedOp) -> str:
    if plumbing.is_merged(op) and not op.reason.startswith(MERGED_INTO):
        return MERGED_INTO + "an earlier layer with the same input"
    return op.reason


def _heading(group: Sequence[ExplainedOp]) -> str:
    first = group[0]
    details = first.kernel, first.rounding, reasons.merged([_reason(op) for op in group])
    return f"{_scheme(first)}, {len(group)} op(s): {'; '.join(filter(None, details))}".removesuffix(": ")


def _patterns(group: Sequence[ExplainedOp]) -> list[str]:
    names_by_tail = defaultdict(list)
    for op in group:
        # The name of a composite op says what it is made of.
        fused = () if op.kind.startswith(f"{namespaces.COMPOSITES}::") else op.fused
        names_by_tail["".join(f" + {reasons.op_of(name)}" for name in fused)].append(op.name)
    return [
        printable(pattern + tail)
        for tail, names in names_by_tail.items()
        for pattern in braces.patterns(names, _WIDTH - len(_INDENT + tail))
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
