"""The sizes that an exported program takes.

Torch guards each answer about a size that it relied on while it traced. Many only chose between kernels or
layouts inside one op, and the file, which holds the whole op, chooses again when it runs.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.exported_program import _convert_guards_to_code
from torch.export.graph_signature import InputKind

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
    for guard in guards_of(exported):
        for size, other in (guard.args, guard.args[::-1]) if _relation(guard) == "==" else ():
            if size in ranges and type(other).__name__ == "Min" and size in other.args:
                limits = [limit for limit in other.args if limit.is_Integer]
                _set_range(exported, size, ranges[size].lower, min([ranges[size].upper, *limits]))


def require_at_least(exported: ExportedProgram, least: int) -> None:
    """Refuse smaller sizes of each free axis. Torch itself checks no lower bound under 3."""
    for symbol in _symbols(exported):
        bounds, (source, *_) = (
            exported.range_constraints[symbol],
            shape_env_of(exported).var_to_sources[symbol],
        )
        _set_range(exported, symbol, max(least, bounds.lower), bounds.upper)
        exported._guards_code.append(f"{source.name} >= {least}")


def allow_special_sizes(exported: ExportedProgram) -> None:
    """Drop torch's guards against a size that has a shortcut, such as 1. The general way computes it too.

    The guards of the model's own branches are ops, and stay.
    """
    if (shape_env := shape_env_of(exported)) is None:
        return
    traced = set(_convert_guards_to_code(exported.graph_module))
    shape_env.guards[:] = [guard for guard in shape_env.guards if not _is_about_a_shortcut(guard.expr)]
    ours = [code for code in exported._guards_code if code not in traced]
    exported._guards_code = ours + _convert_guards_to_code(exported.graph_module)
    asserts = exported.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default)
    asserted = [x.meta["val"].node.expr for node in asserts for x in node.all_input_nodes]
    conditions = [*guards_of(exported), *asserted]
    for symbol in _symbols(exported):
        bounds, own = (
            exported.range_constraints[symbol],
            [c for c in conditions if c.free_symbols == {symbol}],
        )
        most = max(2, int(bounds.lower))
        least = next((n for n in range(1, most) if all(_holds(c, symbol, n) for c in own)), most)
        _set_range(exported, symbol, least, bounds.upper)


def _set_range(exported: ExportedProgram, size: Any, least: Any, most: Any) -> None:
    exported.range_constraints[size] = type(exported.range_constraints[size])(least, most)


def _relation(guard: Any) -> str:
    """A guard's operator. Testing for SymPy's classes would add its import to jitquant's."""
    return getattr(guard, "rel_op", "")


def _is_about_a_shortcut(guard: Any) -> bool:
    if _relation(guard) == "!=":
        return "Mod" not in str(guard)
    if _relation(guard) in (">", "<"):
        # Comparing two strides gives ``n < m * n``, which says that m is not 1.
        is_size = guard.lts.is_integer and guard.gts.is_integer and not guard.lts.is_nonpositive
        return bool(is_size and (guard.gts / guard.lts).as_numer_denom()[1] == 1)
    return _relation(guard) in (">=", "<=") and bool(guard.lts == 2)


def _holds(condition: Any, symbol: Any, size: int) -> bool:
    try:
        return bool(condition.subs(symbol, size))
    except (ZeroDivisionError, AssertionError):
        return False


def _inputs(exported: ExportedProgram) -> Iterator[Tensor]:
    specs = exported.graph_signature.input_specs
    for node, spec in zip(exported.graph.find_nodes(op="placeholder"), specs, strict=True):
        if spec.kind is InputKind.USER_INPUT and isinstance(node.meta.get("val"), Tensor):
            yield node.meta["val"]


def _free_sizes(exported: ExportedProgram) -> list[Any]:
    return [size for x in _inputs(exported) for size in x.shape if isinstance(size, torch.SymInt)]


def _symbols(exported: ExportedProgram) -> list[Any]:
    return list(dict.fromkeys(size.node.expr for size in _free_sizes(exported) if size.node.expr.is_Symbol))


def shape_env_of(exported: ExportedProgram) -> Any:
    return next((size.node.shape_env for size in _free_sizes(exported)), None)


def guards_of(exported: ExportedProgram) -> list[Any]:
    shape_env = shape_env_of(exported)
    return [shape_env.replace(guard.expr) for guard in shape_env.guards] if shape_env else []
