"""Exports the loop over a batch's groups of samples as a ``while_loop``.

A group's size and length are read from tensors. So in the loop they are symbols without an example, which
torch calls unbacked. If the loop's body cannot be traced on those, the file runs each batch whole.
"""

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from ..batching.group_loop import group_choice
from ..errors import ModelError
from ..export.guards import always_raises
from ..ir import Constant, Node, Value, types
from ..log import logger
from ..program import Program
from .interpreter import Interpreter, dense_copy, outer_values
from .operators import Operators


def always_split(program: Program) -> None:
    """Split any batch that may be, since a file cannot choose by its input's size."""
    for choice in filter(None, map(group_choice, program.walk())):
        if both := choice.inputs[0].made_by("aten::__and__"):
            both.set_input(0, Constant(True))


class GroupOperators(Operators):
    """Spares torch the questions about a group's sizes that it cannot answer."""

    def apply(self, node: Node, operands: list[Any]) -> Any:
        if _is_under_split(node):
            if node.kind == "aten::Int" and isinstance(operands[0], Tensor):
                return _read(operands[0])
            # An axis that broadcasts need not be cut, even if the batch has that size too.
            if node.kind == "aten::eq" and isinstance(operands[0], int) and operands[0] == 1:
                return False
        if node.kind == "aten::narrow" and _is_unbacked(operands[2:]):
            # Otherwise torch gives the result a size that allows for limits beyond the end.
            x, axis, start, length = operands
            for limit in (start, start + length):
                torch._check(limit <= x.size(axis))
        if (
            node.kind == "aten::adaptive_avg_pool2d"
            and operands[1] == [1, 1]
            and _is_unbacked(operands[0].shape)
        ):
            # This is what the op computes, after it has asked whether there are several samples.
            return operands[0].mean([-1, -2], keepdim=True)
        return super().apply(node, operands)


class GroupInterpreter(Interpreter):
    def loop(self, node: Node, trips: Any, goes_on: Any, *carried: Any) -> Sequence[Any]:
        choice = group_choice(node)
        if choice is not None and self.decide(node, self.read(choice.inputs[0])):
            try:
                return self.while_loop(node)
            except ModelError as error:
                logger.info("The file runs each batch whole. %s", error)
                self.values[choice.inputs[0]] = False
        return super().loop(node, trips, goes_on, *carried)

    def evaluate(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        results = super().evaluate(node, operands)
        if node.kind == "aten::__and__" and _decides_split(node.output):
            return [self.decide(node, results[0])]
        return results

    def branch(self, node: Node, condition: Any) -> Sequence[Any]:
        raises = list(map(always_raises, node.blocks))
        if not (any(raises) and _is_unbacked([condition])):
            return super().branch(node, condition)
        torch._check(torch.sym_not(condition) if raises[0] else condition)
        return self.run(node.blocks[raises.index(False)])

    def while_loop(self, loop: Node) -> Sequence[Any]:
        """The loop carries whether it is done, the index of the next sample, and the results so far."""
        for value in outer_values(loop):
            for known in (self.values, self.operators.numbers):
                if isinstance(known.get(value), torch.SymBool):
                    known[value] = self.decide(loop, known[value])
        operands, enter = self.captured(loop)
        operands = tuple(_unshared(operands))
        count = len(loop.outputs) - 1
        # Saving a model may reorder what its loops carry.
        at = [value.type for value in loop.outputs].index(types.INT)

        def trip(start: Tensor, wholes: Sequence[Tensor | None], given: Sequence[Any]) -> Sequence[Any]:
            first = _read(start)
            torch._check(first >= 0)
            goes_on, *filled = enter(given).run(loop.blocks[0], [0, *wholes[:at], first, *wholes[at:]])
            following = filled.pop(at)
            return (
                torch.scalar_tensor(goes_on, dtype=torch.bool).logical_not(),
                start + (following - first),
                *filled,
            )

        def body(is_done: Tensor, start: Tensor, *rest: Any) -> tuple[Tensor, ...]:
            wholes = [dense_copy(x, order) for x, order in zip(rest, orders, strict=False)]
            return tuple(trip(start, wholes, rest[count:]))

        # The first trip would allocate the results. It is tried, but not recorded, to learn their shapes.
        start = torch.zeros([], dtype=torch.int64)
        mode: Any = detect_fake_mode([start])
        with disable_proxy_modes_tracing(), mode.shape_env.ignore_fresh_unbacked_symbols():
            tried = trip(start.clone(), [None] * count, operands)[2:]
        orders = [x.dim_order() for x in tried]
        wholes = [
            torch.empty_permuted(x.shape, order, dtype=x.dtype)
            for x, order in zip(tried, orders, strict=True)
        ]
        initial = torch.zeros([], dtype=torch.bool), start, *wholes
        _, end, *results = torch.ops.higher_order.while_loop(
            lambda is_done, *_: is_done.logical_not(), body, initial, operands
        )
        return [*results[:at], end, *results[at:]]


def _decides_split(condition: Value) -> bool:
    """Whether the batch is split only if this holds."""
    return any(
        _decides_split(user.output) if user.kind == "aten::__and__" else _is_choice(user)
        for user in condition.users
        if condition.type == types.BOOL
    )


def _is_under_split(node: Node) -> bool:
    """Whether the node is in a branch on whether the batch is split."""
    branches = (block.owner for block in node.block.scopes() if block.owner)
    return any(_is_choice(user) for branch in branches for user in branch.inputs[0].users)


def _is_choice(node: Node) -> bool:
    return node.block.owner is not None and group_choice(node.block.owner) is node


def _is_unbacked(items: Iterable[Any]) -> bool:
    return any(
        isinstance(x, torch.SymInt | torch.SymBool) and free_unbacked_symbols(x.node.expr) for x in items
    )


def _unshared(operands: Iterable[Any]) -> Iterator[Any]:
    """The operands of a ``while_loop`` may not share memory, as a mask and its first row do."""
    owners: dict[StorageWeakRef, Tensor] = {}
    for x in operands:
        is_shared = (
            isinstance(x, Tensor) and owners.setdefault(StorageWeakRef(x.untyped_storage()), x) is not x
        )
        yield x.clone() if is_shared else x


def _read(number: Tensor) -> Any:
    """Torch cannot trace ``item`` inside a ``while_loop``."""
    return torch.ops.aten._local_scalar_dense(number)


def make_storable(exported: ExportedProgram) -> None:
    """Remove what tracing a ``while_loop`` leaves, and torch cannot save or warns of when it loads."""
    graphs = [
        module.graph for module in exported.graph_module.modules() if isinstance(module, fx.GraphModule)
    ]
    for graph in graphs:
        _spell_out_sums(graph)
    values = (x for graph in graphs for node in graph.nodes for x in pytree.tree_leaves(node.meta.get("val")))
    used = {
        symbol for x in values if isinstance(x, Tensor | torch.SymInt) for symbol in free_unbacked_symbols(x)
    }
    for symbol in [x for x in exported.range_constraints if free_unbacked_symbols(x) and x not in used]:
        del exported.range_constraints[symbol]


def _spell_out_sums(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=torch.sym_sum):
        # The terms come as one list, or as separate arguments.
        total, *terms = sorted(pytree.tree_leaves(node.args), key=lambda term: isinstance(term, int))
        for term in terms:
            value = total.meta["val"] + (term if isinstance(term, int) else term.meta["val"])
            with graph.inserting_before(node):
                total = graph.call_function(operator.add, (total, term))
            total.meta.update(node.meta, val=value)
        node.replace_all_uses_with(total)
        graph.erase_node(node)
