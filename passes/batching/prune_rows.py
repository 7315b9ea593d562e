"""Computes only the first or the last row of a result, where nothing else of it is read.

    %a = attention(%q, %k, %v, %mask)          %a = attention(first(%q), %k, %v, first(%mask))
    %y = layer_norm(linear(%a) + %x)           %y = layer_norm(linear(%a) + first(%x))
    %z = select(%y, 1, 0)                      %z = select(%y, 1, 0)

``first`` narrows an axis to one row. It does so only if the input has the shapes that the analysis assumed,
so any other input still gets the whole computation. This runs after planning, and changes no decision.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from torch import Tensor

from ..analysis.aliasing import Aliases
from ..analysis.sizes import listed
from ..ir import Builder, Constant, Node, Value, constant
from ..lowering.layout import relax_views
from ..ops import kinds, table
from ..ops.axes import Axes, Read
from ..ops.symbolic import LENGTH, ONE, Shape, Size, product
from ..ops.traits import Trait
from ..ops.view_rules import FIRST, LAST, span
from ..planning.passes import target_of
from ..program import Program
from .assumptions import either
from .regions import Region, find_region, is_large, units

_RESHAPES = kinds.aten("view reshape _unsafe_view")
# These have sizes or indices for the whole axis.
_NEED_ALL_ROWS = kinds.aten("expand expand_as view_as reshape_as unflatten repeat gather cat stack")


def prune_rows(program: Program) -> bool:
    """Leave out the rows that nobody reads, where only the first or the last token is."""
    if target_of(program).costs.grouping is None:
        return False
    changed = False
    for name, method in program.methods.items():
        if not any(span(node) in (FIRST, LAST) for node in method.body) or not is_large(program, method):
            continue
        region = find_region(program, name)
        if not isinstance(region, Region):
            continue
        rows = _Rows.found(region, units(program.plan))
        if layers := [node for node in rows.pruned if table.has(node, Trait.LAYER)]:
            rows.rewrite()
            method.body, changed = region.body, True
            end = "first" if rows.pruned[layers[-1]].index == 0 else "last"
            program.plan.batching.append(
                f"{name} computes only the {end} row in {len(layers)} layer(s), from {layers[-1].name} on"
            )
    if changed:
        relax_views(program, Aliases(program))
    return changed


@dataclass(frozen=True)
class _Row:
    """The row at ``index``, 0 or -1, of a factor of ``axis`` that has ``size`` rows.

    If the axis has other factors too, ``outer`` is the product of those before.
    """

    axis: int
    index: int
    size: Size
    outer: Size = ONE

    def fills_axis(self, shape: Shape) -> bool:
        return product(shape[self.axis]) == self.size


class _Rows:
    """The nodes that compute one row, which is found by walking back from the ops that read one."""

    def __init__(self, region: Region, whole: Collection[Node]) -> None:
        self.region, self.axes = region, region.facts.axes
        self.pruned: dict[Node, _Row] = {}
        # The row that each node needs of an operand.
        self.needs: dict[tuple[Node, Value], tuple[Read, _Row]] = {}
        for node in reversed([node for node in region.nodes if node in self.axes]):
            row = None if node in whole else self._only_row_read(node)
            needs = row and self._needs(node, row)
            if row and needs:
                self.pruned[node] = row
            self.needs |= {(node, read.value): (read, row) for read, row in needs or self._takes_row(node)}

    @classmethod
    def found(cls, region: Region, kernels: list[set[str]]) -> "_Rows":
        """Leaves nodes whole until each cut lies between kernels, and on an axis of its own."""
        whole: set[Node] = set()
        while True:
            rows = cls(region, whole)
            names = {node.name for node in rows.pruned}
            torn = {name for kernel in kernels if not kernel <= names for name in kernel}
            misfits = {node for node in rows.pruned if node.name in torn}
            misfits |= {node for node, read, row in rows._cuts() if not row.fills_axis(read.shape)}
            if not misfits:
                return rows
            whole |= misfits

    def _cuts(self) -> list[tuple[Node, Read, _Row]]:
        """Where a pruned node reads a whole tensor, in program order."""
        needs = [(node, read, row) for (node, _), (read, row) in self.needs.items() if node in self.pruned]
        return [need for need in reversed(needs) if need[1].value.node not in self.pruned]

    def _takes_row(self, node: Node) -> list[tuple[Read, _Row]]:
        if (taken := span(node)) is None or taken not in (FIRST, LAST):
            return []
        read = self.axes[node].reads[0]
        axis = read.along.index(None)
        return [(read, _Row(axis, taken.start, product(read.shape[axis])))] if read.shape[axis] else []

    def _only_row_read(self, node: Node) -> _Row | None:
        uses = [(user, value) for value in node.outputs for user in value.users]
        rows = {self.needs[use][1] for use in uses if use in self.needs}
        if len(rows) != 1 or any(map(self.region.facts.aliases.is_written, node.outputs)):
            return None
        (row,) = rows
        rank = len(self.axes[node].shape)
        return row if all(use in self.needs or self._ignores(use[0], row, rank) for use in uses) else None

    def _ignores(self, user: Node, row: _Row, rank: int) -> bool:
        """Whether a query of a tensor's metadata has the same effect if the tensor has only this row."""
        if (user.kind, user.overload) != ("aten::size", "int"):
            return user.kind in ("aten::dim", "prim::dtype", "prim::device")
        axis = user.const("dim")
        if axis is ... or axis % rank != row.axis:
            return axis is not ...
        # The size may only be stated again, by reshapes that will get another.
        return all(
            sizes.kind == "prim::ListConstruct"
            and all(
                reshape in self.pruned
                and reshape.kind in _RESHAPES
                and [n for n, x in enumerate(sizes.inputs) if x is user.output] == [self.pruned[reshape].axis]
                for reshape in sizes.output.users
            )
            for sizes in user.output.users
        )

    def _needs(self, node: Node, row: _Row) -> list[tuple[Read, _Row]]:
        """The rows of operands that a row of the result comes from. None are listed if it needs more."""
        axes = self.axes[node]
        if node.kind in _NEED_ALL_ROWS or axes.parts is not None or row.axis in axes.indexed:
            return []
        if axes.reshapes:
            return self._through_reshape(node, axes, row)
        needs = []
        for read in axes.reads:
            axis = read.along.index(row.axis) if row.axis in read.along else None
            if axis is None and any(other.value is read.value for other in axes.reads if other is not read):
                return []
            if axis is None or not read.shape[axis]:
                continue
            # A row of each would hide from the op that its operands differ in size.
            is_checked = not read.broadcasts or read.shape[axis] == (LENGTH,)
            if not (is_checked and read.value.is_tensor and read.shape[axis] == axes.shape[row.axis]):
                return []
            needs.append((read, replace(row, axis=axis)))
        rows_by_operand = {(read.value, row) for read, row in needs}
        return needs if len(rows_by_operand) == len({read.value for read, _ in needs}) else []

    def _through_reshape(self, node: Node, axes: Axes, row: _Row) -> list[tuple[Read, _Row]]:
        if node.kind in _RESHAPES:
            sizes = listed(node.inputs[1])
            if sizes is None:
                return []
            inferred = [axis for axis, size in enumerate(sizes) if constant(size) == -1]
            if not row.fills_axis(axes.shape) and inferred not in ([], [row.axis]):
                return []
        (read,) = axes.reads
        outer = product(map(product, axes.shape[: row.axis])) * row.outer
        for axis, factors in enumerate(read.shape):
            if outer.is_whole and (product(factors) / (outer * row.size)).is_whole:
                return [(read, replace(row, axis=axis, outer=outer))]
            outer /= product(factors)
        return []

    def rewrite(self) -> None:
        region = self.region
        region.gather()
        build, assumptions = Builder(region.nodes[0]), region.facts.assumptions
        holds = assumptions.test(build, assumptions.sizes(build))
        done: dict[tuple[Value, int, int], Value] = {}
        for node, read, row in self._cuts():
            key = x, axis, index = read.value, row.axis - len(read.shape), row.index
            if key not in done:
                done[key] = Builder(node).inline(_row, x, holds, axis, -axis, index)
            node.set_inputs([done[key] if value is x else value for value in node.inputs])
        self._restate_sizes(holds)

    def _restate_sizes(self, holds: Value) -> None:
        done: dict[tuple[object, int], Value] = {}
        for node, row in reversed(self.pruned.items()):
            sizes = list(listed(node.inputs[1]) or ()) if node.kind in _RESHAPES else []
            if sizes and constant(size := sizes[row.axis]) != -1:
                build = Builder(node)
                key = size, 1 if row.fills_axis(self.axes[node].shape) else -1
                if key not in done:
                    done[key] = either(build, holds, Constant(key[1]), size)
                sizes[row.axis] = done[key]
                node.set_input(1, build.value(sizes))


def _row(x: Tensor, holds: bool, axis: int, rank: int, index: int) -> Tensor:
    """A tensor that broadcasts may lack the axis."""
    return x.narrow(axis, index, 1).contiguous() if holds and x.dim() >= rank else x
