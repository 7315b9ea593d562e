"""Removes casts to the dtype that a tensor has already, which models put around their norms.

%y = aten::linear(%x, float32[8, 8])
%z = aten::to(%y, float32)                  %z is %y
"""

import torch

from ..analysis.aliasing import Aliases
from ..analysis.tensors import TensorFacts
from ..ir import Node, Value, types
from ..ops.inference import given_dtype
from ..program import Program
from .dead_code import remove_dead_code

# These keep a float dtype that all their tensors have. A decomposed norm consists of them.
_ARITHMETIC = {f"aten::{name}" for name in "add mul div pow square sqrt rsqrt mean".split()}


def remove_noop_casts(program: Program) -> bool:
    """Remove the casts that provably return their operand."""
    dtypes, changed = _Dtypes(program), False
    for node in program.walk():
        wanted = dtypes.cast_to(node)
        if wanted is not None and wanted == dtypes.of(node.inputs[0], node):
            node.replace_with(node.inputs[0])
            changed = True
        else:
            dtypes.visit(node)
    if changed:
        remove_dead_code(program)
    return changed


class _Dtypes:
    """The dtypes of ``TensorFacts``, and those of arithmetic. It must visit nodes in program order."""

    def __init__(self, program: Program) -> None:
        self.facts = TensorFacts(Aliases(program), program.walk())
        self.derived: dict[Value, torch.dtype | None] = {}

    def of(self, value: Value, at: Node) -> torch.dtype | None:
        return self.derived.get(value) or self.facts.dtype(value, at)

    def visit(self, node: Node) -> None:
        if node.kind not in _ARITHMETIC or (node.has_arg("dtype") and node.const("dtype") is not None):
            return
        seen = {self.of(value, node) for value in node.inputs if types.may_promote(value.type)}
        dtype = seen.pop() if len(seen) == 1 else None
        if dtype is not None and dtype.is_floating_point:
            self.derived[node.outputs[0]] = dtype

    def cast_to(self, node: Node) -> torch.dtype | None:
        """The dtype that the node casts to, if that is known and it does nothing else."""
        if node.kind == "aten::type_as":
            return self.of(node.inputs[1], node)
        if (node.kind, node.overload) != ("aten::to", "dtype"):
            return None
        if node.const("copy") is not False or node.const("memory_format") is not None:
            return None
        if query := node.arg("dtype").made_by("prim::dtype"):
            return self.of(query.inputs[0], node)
        return given_dtype(self.facts, node)
