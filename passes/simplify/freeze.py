"""Specializes a program to its weights and to evaluation mode.

Attributes that nothing writes become constants, and whatever depends only on constants is
computed. Each step uncovers work for the others, so they repeat until nothing changes::

    %t = state::get["bn.training"]
    If(%t): ...update the statistics...        %y = aten::batch_norm(%x, <weight>, ..., False)
    %w = state::get["bn.weight"]
    %y = aten::batch_norm(%x, %w, ..., %t)
"""

from collections.abc import Hashable
from typing import Any

import torch

from ..analysis import effects
from ..analysis.aliasing import Aliases
from ..analysis.flow import closure
from ..ir import Block, Constant, Node, Value, constant, namespaces, types, writer
from ..ir.data import identity, tensors_in
from ..ir.graph import GET_STATE
from ..ops import table
from ..program import Program
from .dead_code import remove_dead_code
from .peephole import Peephole

# A fold may not add more than this to the file, unless it yields a weight.
_MAX_GROWTH_BYTES = 1 << 16

# These depend on the caller's thread or on memory, or would turn stored integers into floats.
_NEVER_FOLDED = {"aten::dequantize", "aten::empty", "aten::empty_like", "aten::new_empty", "prim::id"}
_NEVER_FOLDED |= {"aten::is_autocast_enabled", "aten::get_autocast_dtype"}


def freeze(program: Program) -> bool:
    """Turn attributes that never change into constants, and fold what depends only on them."""
    return fold_constants(program, frozen=set(program.state))


def fold_constants(program: Program, frozen: set[str] | None = None) -> bool:
    """``frozen`` names the attributes that may become constants."""
    return _Folder(program, frozen or set()).run()


def fold_scalars(program: Program) -> bool:
    """Fold numbers, lists of sizes and branches, but compute no tensor. A lowered program may take this."""
    return _ScalarFolder(program, set()).run()


class _Folder:
    def __init__(self, program: Program, frozen: set[str]) -> None:
        self.program = program
        self.frozen = frozen
        # Sharing results keeps a weight that several methods derive alike as one tensor.
        self.results: dict[Hashable, tuple[list[Any], list[Any] | None]] = {}

    def run(self) -> bool:
        changed = False
        while self.sweep() | remove_dead_code(self.program):
            changed = True
        return changed

    def sweep(self) -> bool:
        self.aliases = Aliases(self.program)
        self.weight_sources = _weight_sources(self.program)
        changed = False
        for method in self.program.methods.values():
            self.peephole = Peephole(self.aliases)
            changed |= self.block(method.body)
        return changed

    def block(self, block: Block) -> bool:
        changed = False
        for node in block:
            if node.kind == "prim::If" and isinstance(taken := constant(node.inputs[0]), bool):
                self.take_branch(node, node.blocks[0 if taken else 1])
                changed = True
                continue
            for inner in node.blocks:
                changed |= self.block(inner)
            changed |= self.read_attribute(node) or self.evaluate(node) or self.peephole.visit(node)
        return changed

    def take_branch(self, branch: Node, taken: Block) -> None:
        self.block(taken)
        for node in taken:
            node.move_before(branch)
        branch.replace_with(*taken.results)

    def read_attribute(self, node: Node) -> bool:
        if node.kind != GET_STATE or (path := node.attrs["path"]) not in self.frozen:
            return False
        slot = self.program.state[path]
        if path in self.aliases.assigned or not types.is_data(slot.type):
            return False
        if self.aliases.is_written(node.output):
            return False
        is_training_flag = path.rpartition(".")[2] == "training" and slot.type == types.BOOL
        node.replace_with(Constant(False if is_training_flag else _on_cpu(slot.value), slot.type))
        return True

    def evaluate(self, node: Node) -> bool:
        if node.blocks or node.kind in _NEVER_FOLDED or not _has_constant_inputs(node):
            return False
        if effects.has_effects(node) or not all(map(self.can_be_constant, node.outputs)):
            return False
        arguments = [constant(value) for value in node.inputs]
        spelling = (node.kind, repr(node.attrs), *(str(v.type) for v in (*node.inputs, *node.outputs)))
        key = (spelling, identity(arguments))
        if key not in self.results:
            results = writer.evaluate(node, arguments)
            if (
                results
                and node not in self.weight_sources
                and _growth(arguments, results) > _MAX_GROWTH_BYTES
            ):
                results = None
            self.results[key] = (arguments, results)
        if (results := self.results[key][1]) is None:
            return False
        node.replace_with(*(Constant(data, v.type) for data, v in zip(results, node.outputs, strict=True)))
        return True

    def can_be_constant(self, value: Value) -> bool:
        return types.is_data(value.type) and not (
            self.aliases.is_written(value) or self.aliases.escapes(value)
        )


class _ScalarFolder(_Folder):
    def can_be_constant(self, value: Value) -> bool:
        is_scalar = value.type in (types.BOOL, types.INT, types.list_of(types.INT))
        return (
            is_scalar
            and namespaces.of(value.node.kind) in ("aten", "prim")
            and super().can_be_constant(value)
        )


def _has_constant_inputs(node: Node) -> bool:
    if not node.inputs:
        return node.kind == "prim::ListConstruct"
    return all(isinstance(value, Constant) for value in node.inputs)


def _on_cpu(data: Any) -> Any:
    if isinstance(data, list):
        return [_on_cpu(item) for item in data]
    return data.cpu() if isinstance(data, torch.Tensor) else data


def _growth(arguments: list[Any], results: list[Any]) -> int:
    def size(data: Any) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(data))

    return size(results) - size(arguments)


def _weight_sources(program: Program) -> set[Node]:
    """The nodes that a weight is computed from."""
    weights = [
        node.arg(name) for node in program.walk() if (op_def := table.lookup(node)) for name in op_def.weights
    ]
    return {value.node for value in closure(weights, lambda value: value.node.inputs)}
