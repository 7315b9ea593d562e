"""The sizes that an exported program takes.

Torch guards each answer about a size that it relied on while it traced. Many only chose between kernels or
layouts inside one op, and the file, which holds the whole op, chooses again when it runs.
"""

import ast
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils._sympy.functions import Min
from torch.utils._sympy.value_ranges import ValueRanges

# A free axis's least size, and its greatest if it has one.
Bounds = tuple[int, int | None]


def input_sizes(exported: ExportedProgram) -> list[list[int | Bounds]]:
    """The sizes of each input that is a tensor."""

    def describe(size: int | torch.SymInt) -> int | Bounds:
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size)
        bounds = exported.range_constraints[size.node.expr]
        return max(1, int(bounds.lower)), int(bounds.upper) if bounds.upper.is_Integer else None

    return [list(map(describe, x.shape)) for x in _inputs(exported)]


def note_limits(exported: ExportedProgram) -> None:
    """Make a range of the guard ``n == min(n, 512)``, which a slice of a table of positions leaves."""
    ranges = exported.range_constraints
    for guard in _guards(exported):
        for size, other in (guard.args, guard.args[::-1]) if isinstance(guard, sympy.Eq) else ():
            if size in ranges and isinstance(other, Min) and size in other.args:
                limits = [limit for limit in other.args if limit.is_Integer]
                ranges[size] = ValueRanges(ranges[size].lower, min([ranges[size].upper, *limits]))


def allow_special_sizes(exported: ExportedProgram) -> None:
    """Drop torch's guards against a size that has a shortcut, such as 1. The general way computes it too.

    The guards of the model's own branches are ops, and stay.
    """
    exported._guards_code = [code for code in exported._guards_code if not _excludes_one_size(code)]
    asserts = exported.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default)
    conditions = [guard for guard in _guards(exported) if not isinstance(guard, sympy.Ne)]
    conditions += [x.meta["val"].node.expr for node in asserts for x in node.all_input_nodes]
    for size, bounds in exported.range_constraints.items():
        if size.is_Symbol and bounds.lower in (1, 2):
            takes_one = all(condition.subs(size, 1) is not sympy.false for condition in conditions)
            exported.range_constraints[size] = ValueRanges(1 if takes_one else 2, bounds.upper)


def _excludes_one_size(code: str) -> bool:
    test = ast.parse(code, mode="eval").body
    return isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.NotEq) and "%" not in code


def _inputs(exported: ExportedProgram) -> Iterator[Tensor]:
    specs = exported.graph_signature.input_specs
    for node, spec in zip(exported.graph.find_nodes(op="placeholder"), specs, strict=True):
        if spec.kind is InputKind.USER_INPUT and isinstance(node.meta.get("val"), Tensor):
            yield node.meta["val"]


def _guards(exported: ExportedProgram) -> list[Any]:
    symbols = [size.node for x in _inputs(exported) for size in x.shape if isinstance(size, torch.SymInt)]
    return [
        symbol.shape_env.replace(guard.expr) for symbol in symbols[:1] for guard in symbol.shape_env.guards
    ]
