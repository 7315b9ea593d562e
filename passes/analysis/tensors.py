"""Ranks and dtypes that hold for every input on which the program does not raise.

Each tensor's property is a known value or that of an earlier tensor, its root. An op that insists
on a value, as a convolution does on its weight's dtype, settles the root for its own block.
"""

from collections.abc import Iterable
from typing import Any

import torch

from ..bridge import types
from ..ir import Block, Constant, Node, Value, constant
from ..ops import kinds

_GIVES_AXES = kinds.SPATIAL | kinds.NORMS | kinds.WEIGHTED | kinds.aten("cat stack flatten unsqueeze")


class _Property:
    def __init__(self) -> None:
        self.terms: dict[Value, Any] = {}
        self.settled: dict[Value, dict[Block, Any]] = {}

    def root(self, value: Value) -> Any:
        return self.terms.get(value, value)

    def term(self, value: Value, at: Node) -> Any:
        """The known property, or else the root that has the same one."""
        root = self.root(value)
        if isinstance(root, Value) and (facts := self.settled.get(root)):
            return next((facts[block] for block in at.block.scopes() if block in facts), root)
        return root

    def known(self, value: Value, at: Node) -> Any:
        term = self.term(value, at)
        return None if isinstance(term, Value) else term

    def settle(self, value: Value, at: Node, fact: Any) -> None:
        if isinstance(root := self.root(value), Value):
            self.settled.setdefault(root, {})[at.block] = fact


class TensorFacts:
    """Facts learnt from the nodes visited so far, in program order."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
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
        terms = [self.dtype(value, at) or self._dtypes.term(value, at) for value in (first, second)]
        return bool(terms[0] == terms[1])

    def visit(self, node: Node) -> None:
        if checked := _required_number(node):
            self._learn(*checked, node)
        if not node.inputs or not node.outputs or not node.outputs[0].is_tensor:
            return
        if node.rank is not None:
            self._ranks.settle(node.inputs[0], node, node.rank)
        kind = kinds.functional(node.kind)
        if (rank := self._result_rank(kind, node)) is not None:
            self._ranks.terms[node.outputs[0]] = rank
        if kind in _GIVES_AXES or (
            kind in kinds.BROADCASTING and any(self.least_rank(x, node) for x in node.inputs if x.is_tensor)
        ):
            self._has_axes.settle(self.rank_root(node.outputs[0]), node, True)
        if (dtype := self._result_dtype(kind, node)) is not None:
            self._dtypes.terms[node.outputs[0]] = dtype

    def _learn(self, measure: Value, number: int, check: Node) -> None:
        source = measure.node
        if source.kind == "aten::dim":
            self._ranks.settle(source.inputs[0], check, number)
        elif source.kind == "prim::ListUnpack" and measure is source.outputs[-1]:
            if (size := source.inputs[0].made_by("aten::size")) and size.output.users == [source]:
                self._widths.settle(size.inputs[0], check, number)

    def _rank_term(self, value: Value, at: Node) -> Any:
        if not value.is_tensor:
            return 0
        return self.rank(value, at) if isinstance(value, Constant) else self._ranks.term(value, at)

    def _result_rank(self, kind: str, node: Node) -> Any:
        first = node.inputs[0]
        if kind in ("aten::cat", "aten::stack") and (items := first.made_by("prim::ListConstruct")):
            ranks = {self._rank_term(item, node) for item in items.inputs}
            unedited = len(ranks) == 1 and all(u.kind == kind for u in first.users)
            return ranks.pop() if unedited and kind == "aten::cat" else None
        if not first.is_tensor:
            return None
        term = self._rank_term(first, node)
        if kind in kinds.KEEPS_RANK or (kind == "aten::mean" and _const(node, "keepdim") is True):
            return term
        if kind in kinds.BROADCASTING and len(node.inputs) > 1:
            other = self._rank_term(node.inputs[1], node)
            if other == 0 or other == term:
                return term
            return max(term, other) if isinstance(term, int) and isinstance(other, int) else None
        if kind in ("aten::view", "aten::reshape", "aten::expand", "aten::permute"):
            return _length(node.inputs[1])
        if kind == "aten::flatten" and _const(node, "end_dim") == -1:
            start = _const(node, "start_dim")
            return start + 1 if isinstance(start, int) and start >= 0 else None
        if kind == "aten::unsqueeze" and isinstance(term, int):
            return term + 1
        return None

    def _result_dtype(self, kind: str, node: Node) -> Any:
        first = node.inputs[0]
        if kind in kinds.WEIGHTED and isinstance(weight := _const(node, "weight"), torch.Tensor):
            if kind != "aten::embedding":
                self._dtypes.settle(first, node, weight.dtype)
            return weight.dtype
        if not first.is_tensor:
            return None
        if kind == "aten::to" and isinstance(code := _const(node, "dtype"), int):
            return types.dtype_of_code(code)
        dtype = self.dtype(first, node)
        if kind != node.kind or kind in kinds.KEEPS_DTYPE:
            return dtype or self._dtypes.term(first, node)
        if dtype is None or not dtype.is_floating_point:
            return None
        if kind in kinds.BROADCASTING:
            other = node.inputs[1]
            return dtype if types.is_number(other.type) or self.dtype(other, node) == dtype else None
        is_plain_mean = kind == "aten::mean" and _const(node, "dtype") is None
        return dtype if kind in kinds.ACTIVATIONS or is_plain_mean else None


def _required_number(node: Node) -> tuple[Value, int] | None:
    """For ``if x != n: raise``, the pair of x and n."""
    if node.kind != "prim::If" or not (test := node.inputs[0].made_by("aten::ne", "aten::eq")):
        return None
    failing = node.blocks[0 if test.kind == "aten::ne" else 1]
    number = constant(test.inputs[1])
    if isinstance(number, int) and any(n.kind == "prim::RaiseException" for n in failing):
        return test.inputs[0], number
    return None


def _const(node: Node, name: str) -> Any:
    return node.const(name) if node.has_arg(name) else ...


def _length(sizes: Value) -> int | None:
    if isinstance(data := constant(sizes), list):
        return len(data)
    items = sizes.made_by("prim::ListConstruct")
    return len(items.inputs) if items and len(sizes.users) == 1 else None
