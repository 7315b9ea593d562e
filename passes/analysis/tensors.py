"""Ranks and dtypes that hold for every input on which the program does not raise.

Each tensor's property is a known value, or equals that of an earlier tensor, its root. An op that requires
a value, as a convolution requires its weight's dtype, fixes the root's property within its own block.
Nothing is known of the shape of a tensor that is reshaped in place.
"""

from collections.abc import Iterable
from typing import Any

import torch

from ..ir import Block, Constant, Node, Value, constant, types
from ..ops import inference, kinds, table
from ..ops.definition import Op
from ..ops.traits import Trait
from .aliasing import Aliases

_COMPOSITE_NORMS = ("composite::add_layer_norm", "composite::add_rms_norm", "composite::rms_norm")


class _Property:
    def __init__(self) -> None:
        self.terms: dict[Value, Any] = {}
        self.required: dict[Value, dict[Block, Any]] = {}

    def root(self, value: Value) -> Any:
        return self.terms.get(value, value)

    def known(self, value: Value, at: Node) -> Any:
        root = self.root(value)
        if not isinstance(root, Value):
            return root
        facts = self.required.get(root)
        return next((facts[block] for block in at.block.scopes() if block in facts), None) if facts else None

    def require(self, value: Value, at: Node, fact: Any) -> None:
        if isinstance(root := self.root(value), Value):
            self.required.setdefault(root, {})[at.block] = fact


class TensorFacts:
    """Facts learnt from the nodes visited so far, in program order."""

    def __init__(self, aliases: Aliases, nodes: Iterable[Node] = ()) -> None:
        self._aliases = aliases
        self._ranks = _Property()
        self._dtypes = _Property()
        self._widths = _Property()
        self._has_axes = _Property()
        for node in nodes:
            self.visit(node)

    def rank(self, value: Value, at: Node) -> int | None:
        if isinstance(value, Constant):
            return value.data.dim() if value.is_tensor else None
        rank: int | None = self._ranks.known(value, at)
        return rank

    def rank_root(self, value: Value) -> Value:
        """The earliest tensor that has the rank of this one."""
        root = self._ranks.root(value)
        return root if isinstance(root, Value) else value

    def least_rank(self, value: Value, at: Node) -> int:
        """The rank if that is known, and else 1 for a tensor that cannot be 0-d."""
        rank = self.rank(value, at)
        return int(bool(self._has_axes.known(self.rank_root(value), at))) if rank is None else rank

    def width(self, value: Value, at: Node) -> int | None:
        """The size of the last axis, if the program has checked it."""
        width: int | None = self._widths.known(value, at)
        return width

    def dtype(self, value: Value, at: Node) -> torch.dtype | None:
        if isinstance(value, Constant):
            return value.data.dtype if value.is_tensor else None
        dtype: torch.dtype | None = self._dtypes.known(value, at)
        return dtype

    def same_dtype(self, first: Value, second: Value, at: Node) -> bool:
        return bool(self.dtype_term(first, at) == self.dtype_term(second, at))

    def dtype_term(self, value: Value, at: Node) -> torch.dtype | Value:
        """The dtype, or else the earliest tensor that has the same one."""
        return self.dtype(value, at) or self._dtypes.root(value)

    def rank_term(self, value: Value, at: Node) -> int | Value | None:
        """The rank, or else the earliest tensor that has the same one. That of a number is 0."""
        if not types.is_mutable(value.type):
            return 0
        if not value.is_tensor or self._is_resized(value):
            return None
        rank = self.rank(value, at)
        return self.rank_root(value) if rank is None else rank

    def visit(self, node: Node) -> None:
        if checked := _required_number(node):
            self._learn_from_check(*checked, node)
        if not node.inputs or not node.outputs or not node.outputs[0].is_tensor or node.has_arg("out"):
            return
        if node.rank is not None:
            self._require_shape(self._ranks, node.inputs[0], node, node.rank)
        if not self._is_resized(node.outputs[0]):
            self._infer_rank(node)
        self._infer_dtype(node)

    def _infer_rank(self, node: Node) -> None:
        op_def, result = table.describe_functional(node), node.outputs[0]
        if op_def.rank and (rank := op_def.rank(self, node)) is not None:
            self._ranks.terms[result] = rank
        if self._gives_axes(op_def, node):
            self._has_axes.require(self.rank_root(result), node, True)

    def _gives_axes(self, op_def: Op, node: Node) -> bool:
        if op_def.has(Trait.BROADCASTS):
            return any(self.least_rank(x, node) for x in node.inputs if x.is_tensor)
        if op_def.rank is inference.linear_rank and not inference.has_matrix(self, node):
            return False
        return op_def.has(Trait.GIVES_AXES)

    def _infer_dtype(self, node: Node) -> None:
        op_def, first, dtype = table.describe(node), node.inputs[0], None
        if node.kind in _COMPOSITE_NORMS and (common := inference.float_dtype(self, node)):
            self._dtypes.terms.update(dict.fromkeys(node.outputs, common))
        if node.kind.startswith("aten::") and first.is_tensor and kinds.functional(node.kind) != node.kind:
            dtype = self.dtype_term(first, node)
        elif op_def.dtype and first.is_tensor:
            dtype = op_def.dtype(self, node)
        if dtype is not None:
            self._dtypes.terms[node.outputs[0]] = dtype
            if op_def.has(Trait.WEIGHTED):
                self._dtypes.require(first, node, dtype)

    def _learn_from_check(self, query: Value, number: int, check: Node) -> None:
        source = query.node
        if source.kind == "aten::dim":
            self._require_shape(self._ranks, source.inputs[0], check, number)
        elif source.kind == "prim::ListUnpack" and query is source.outputs[-1]:
            if (size := source.inputs[0].made_by("aten::size")) and size.output.users == [source]:
                self._require_shape(self._widths, size.inputs[0], check, number)

    def _require_shape(self, shapes: _Property, value: Value, at: Node, fact: int) -> None:
        if not self._is_resized(value):
            shapes.require(value, at, fact)

    def _is_resized(self, value: Value) -> bool:
        return not isinstance(value, Constant) and self._aliases.is_resized(value)


def _required_number(node: Node) -> tuple[Value, int] | None:
    """For ``if x != n: raise``, the pair of x and n."""
    if node.kind != "prim::If" or not (test := node.inputs[0].made_by("aten::ne", "aten::eq")):
        return None
    failing = node.blocks[0 if test.kind == "aten::ne" else 1]
    number = constant(test.inputs[1])
    if isinstance(number, int) and any(n.kind == "prim::RaiseException" for n in failing):
        return test.inputs[0], number
    return None
