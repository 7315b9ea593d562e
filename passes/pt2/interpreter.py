"""Runs a method's IR with ``torch.ops``, so that ``torch.export`` can record it.

Sizes are symbols. A branch on them goes the way that the example takes, and the file asserts that it still
does. A branch on values becomes an assertion if one side raises, and otherwise a ``torch.cond``.
Loops are unrolled.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import traceback
from torch.utils import _pytree as pytree

from ..analysis import effects
from ..errors import JitquantError, last_line
from ..export.guards import always_raises
from ..ir import Block, Constant, Node, Value, constant, types
from ..ir.graph import GET_STATE, SET_STATE
from . import scalars
from .operators import Operators, refusal
from .scalars import RuntimeScalar

# The key in an FX node's ``meta["custom"]`` that holds its module path.
PATH = "jitquant_path"
# How the message of an assertion starts, if that stands for a branch on sizes.
OTHER_WAY = "This file was exported for sizes at which a branch goes the other way"

_NUMBERS = (types.BOOL, types.INT, types.FLOAT)


class Interpreter:
    """``load`` gives a constant's data. ``state`` holds each attribute's value, and is updated.

    With ``keeps_branches``, a branch on sizes that gives tensors becomes a ``torch.cond`` too.
    """

    def __init__(
        self,
        operators: Operators,
        load: Callable[[Constant], Any],
        state: dict[str, Any],
        keeps_branches: bool,
    ) -> None:
        self.operators, self.load, self.state, self.keeps_branches = operators, load, state, keeps_branches
        self.values: dict[Value, Any] = {}
        self.asserted: set[Any] = set()
        # Inside a branch of which both sides are run, this tells whether the side counts.
        self.predicate: Tensor | None = None

    def run(self, block: Block, arguments: Sequence[Any] = ()) -> list[Any]:
        self.values.update(zip(block.parameters, arguments, strict=True))
        for node in block:
            try:
                with traceback.annotate({PATH: node.path}):
                    results = self.evaluate(node, list(map(self.read, node.inputs)))
            except JitquantError:
                raise
            except Exception as error:
                raise refusal(node, last_line(error)) from error
            self.values.update(zip(node.outputs, results, strict=True))
        return list(map(self.read, block.results))

    def read(self, value: Value) -> Any:
        return (
            self.load(value)
            if isinstance(value, Constant) and value not in self.values
            else self.values[value]
        )

    def evaluate(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        if node.kind == "prim::If":
            return self.branch(node, operands[0])
        if node.kind == "prim::Loop":
            return self.loop(node, *operands)
        if node.kind == "prim::RaiseException":
            raise refusal(node, f"the example raises {operands[0]!r}.")
        if node.kind in ("prim::TupleUnpack", "prim::ListUnpack"):
            return list(operands[0])
        if node.kind == GET_STATE:
            return [self.state[node.attrs["path"]]]
        if node.kind == SET_STATE:
            self.state[node.attrs["path"]] = operands[0]
            return []
        if node.kind in ("aten::squeeze", "aten::squeeze_"):
            self.fix_rank(node, *operands)
        if node.signature and any(value.is_tensor for value in node.inputs):
            # A flag of an operator cannot be symbolic.
            operands = [self.decide(node, x) if isinstance(x, torch.SymBool) else x for x in operands]
        result = self.operators.apply(node, operands)
        return [result] if len(node.outputs) == 1 else result if node.outputs else []

    def fix_rank(self, node: Node, x: Tensor, axes: int | list[int] | None = None) -> None:
        """Assert which axes a squeeze removes. An input's own axes are left out, as they are tried at 1."""
        for axis in range(x.dim()) if axes is None or not x.dim() else pytree.tree_leaves(axes):
            if isinstance(size := x.shape[axis], torch.SymInt) and not size.node.expr.is_Symbol:
                self.decide(node, size == 1)

    def loop(self, node: Node, trips: Any, goes_on: Any, *carried: Any) -> Sequence[Any]:
        index = 0
        while self.decide(node, goes_on) and self.decide(
            node, trips if isinstance(trips, RuntimeScalar) else index < trips
        ):
            goes_on, *carried = self.run(node.blocks[0], [index, *carried])  # type: ignore[assignment]
            index += 1
        return carried

    def decide(self, node: Node, condition: Any, message: str = "") -> bool:
        """The example's answer to a question about sizes, which the file then asserts."""
        if isinstance(condition, RuntimeScalar):
            raise refusal(node, "its number of steps depends on a tensor's values.")
        if isinstance(condition, bool):
            return condition
        answer = bool(condition)
        if condition.node.expr not in self.asserted and condition.node.expr.free_symbols:
            self.asserted.add(condition.node.expr)
            message = message or f"{OTHER_WAY}, in {node.path or 'forward'}."
            torch.ops.aten._assert_scalar(condition if answer else torch.sym_not(condition), message)
        return answer

    def branch(self, node: Node, condition: Any) -> Sequence[Any]:
        raises = list(map(always_raises, node.blocks))
        message = _message(node.blocks[raises.index(True)], node) if any(raises) else ""
        if self.keeps_branches and not any(raises) and self.can_keep(node, condition):
            return self.cond(node, condition)
        if not isinstance(condition, RuntimeScalar):
            taken = 0 if self.decide(node, condition, message) else 1
            if raises[taken] and self.predicate is not None:
                self.require(scalars.as_tensor(False), message)
                taken = 1 - taken
            return self.run(node.blocks[taken])
        if any(raises):
            self.require(condition.tensor.logical_not() if raises[0] else condition.tensor, message)
            return self.run(node.blocks[raises.index(False)])
        if self.writes_outside(node):
            raise refusal(node, "it depends on a tensor's values, and writes to what lies outside it.")
        if all(value.type in _NUMBERS for value in node.outputs):
            return self.run_both(node, condition.tensor)
        return self.cond(node, condition.tensor)

    def can_keep(self, branch: Node, condition: Any) -> bool:
        is_open = isinstance(condition, torch.SymBool) and bool(condition.node.expr.free_symbols)
        gives_tensors = bool(branch.outputs) and all(value.is_tensor for value in branch.outputs)
        return is_open and gives_tensors and not self.writes_outside(branch)

    def writes_outside(self, branch: Node) -> bool:
        inside, outer = [node for block in branch.blocks for node in block.walk()], outer_values(branch)
        written = [value for node in inside for value in effects.written_inputs(node)]
        variables = [x for x in outer if not isinstance(x, Constant) and types.is_mutable(x.type)]
        variables += [node.output for node in inside if node.kind == GET_STATE]
        return any(node.kind in (SET_STATE, "prim::SetAttr") for node in inside) or any(
            self.operators.aliases.may_alias(x, y) for x in written for y in variables
        )

    def require(self, condition: Tensor, message: str) -> None:
        if self.predicate is not None:
            condition = condition.logical_or(self.predicate.logical_not())
        torch.ops.aten._assert_async.msg(condition, message)

    def run_both(self, node: Node, condition: Tensor) -> list[RuntimeScalar]:
        """Run both sides, and select. TorchScript spells ``and``, ``or`` and nested checks this way."""
        sides = []
        for block, holds in zip(node.blocks, (condition, condition.logical_not()), strict=True):
            inner = copy.copy(self)
            inner.predicate = holds if self.predicate is None else holds.logical_and(self.predicate)
            sides.append(map(scalars.as_tensor, inner.run(block)))
        return [RuntimeScalar(torch.where(condition, x, y)) for x, y in zip(*sides, strict=True)]

    def captured(self, node: Node) -> tuple[tuple[Any, ...], Callable[[Sequence[Any]], "Interpreter"]]:
        """The tensors and sizes that a node's blocks read, and a way to run the blocks on others."""
        outer = outer_values(node)
        paths = [n.attrs["path"] for block in node.blocks for n in block.walk() if n.kind == GET_STATE]
        known = self.operators.numbers
        numbered = [x for x in outer if isinstance(known.get(x), int | float | torch.SymInt)]
        state = {path: self.state[path] for path in paths}
        captured = list(map(self.read, outer)), state, [known[x] for x in numbered]
        leaves, structure = pytree.tree_flatten(captured)
        operands = {id(x): x for x in leaves if isinstance(x, Tensor | torch.SymInt)}

        def enter(given: Sequence[Any]) -> Interpreter:
            inside = dict(zip(operands, given, strict=True))
            data, state, numbers = pytree.tree_unflatten([inside.get(id(x), x) for x in leaves], structure)
            constants = {x: n for x, n in known.items() if isinstance(x, Constant)}
            operators = copy.copy(self.operators)
            operators.numbers = constants | dict(zip(numbered, numbers, strict=True))
            inner = type(self)(operators, self.load, state, self.keeps_branches)
            inner.values.update(zip(outer, data, strict=True))
            return inner

        return tuple(operands.values()), enter

    def cond(self, node: Node, condition: Tensor | torch.SymBool) -> Sequence[Any]:
        """A ``torch.cond`` takes all that its sides read as operands, and gives fresh tensors."""
        operands, enter = self.captured(node)
        structures, orders = [], dict[int, Sequence[int]]()

        def side(block: Block) -> Callable[..., tuple[Tensor, ...]]:
            def run(*given: Any) -> tuple[Tensor, ...]:
                inner = enter(given)
                results = [
                    RuntimeScalar(scalars.as_tensor(x)) if value.type in _NUMBERS else x
                    for value, x in zip(node.outputs, inner.run(block), strict=True)
                ]
                tensors, shape = pytree.tree_flatten(results)
                structures.append(shape)
                if shape != structures[0] or not all(isinstance(x, Tensor) for x in tensors):
                    raise refusal(
                        node, "it depends on a tensor's values, and its sides give different things."
                    )
                return tuple(
                    dense_copy(x, orders.setdefault(i, x.dim_order())) for i, x in enumerate(tensors)
                )

            return run

        results = torch.ops.higher_order.cond(condition, *map(side, node.blocks), operands)
        unflattened: list[Any] = pytree.tree_unflatten(results, structures[0])
        return unflattened


def dense_copy(x: Tensor, order: Sequence[int]) -> Tensor:
    """A dense copy whose axes lie in memory in this order, as both sides of a ``torch.cond`` must agree."""
    if list(order) == sorted(order):
        return x.clone(memory_format=torch.contiguous_format)
    dense = x.permute(*order).clone(memory_format=torch.contiguous_format)
    return dense.permute([order.index(axis) for axis in range(x.dim())])


def outer_values(branch: Node) -> list[Value]:
    """What the blocks of a node read, but do not define."""
    read = [(block, x) for block in branch.blocks for node in block.walk_with_ends() for x in node.inputs]
    outer = (x for block, x in read if isinstance(x, Constant) or block not in x.node.block.scopes())
    return list(dict.fromkeys(outer))


def _message(block: Block, branch: Node) -> str:
    """What a block raises, if that is known before it runs."""
    text = next(node for node in block.walk() if node.kind == "prim::RaiseException").inputs[0]
    known = constant(text.node.inputs[0] if text.made_by("aten::format") else text)
    return known if isinstance(known, str) and known else f"A check in {branch.path or 'forward'} fails."
