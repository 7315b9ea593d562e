"""Ranks and dtypes that hold for every input on which the program does not raise.

Each tensor's property is a known value or that of an earlier tensor, its root. An op that insists
on a value, as a convolution does on its weight's dtype, settles the root for its own block.
Nothing is known of the shape of a tensor that is reshaped in place.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..ir import Block, Constant, Node, Value, constant, types
from ..ops import kinds
from .aliasing import Aliases

GIVES_AXES = kinds.SPATIAL | kinds.NORMS | kinds.aten("linear embedding cat stack flatten unsqueeze")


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
            self._learn(*checked, node)
        if not node.inputs or not node.outputs or not node.outputs[0].is_tensor or node.has_arg("out"):
            return
        if node.rank is not None:
            self._settle(self._ranks, node.inputs[0], node, node.rank)
        if not self._is_resized(node.outputs[0]):
            self._infer_rank(node)
        self._infer_dtype(node)

    def _infer_rank(self, node: Node) -> None:
        kind, result = kinds.functional(node.kind), node.outputs[0]
        if kind in RANK_RULES and (rank := RANK_RULES[kind](self, node)) is not None:
            self._ranks.terms[result] = rank
        if self._gives_axes(kind, node):
            self._has_axes.settle(self.rank_root(result), node, True)

    def _gives_axes(self, kind: str, node: Node) -> bool:
        if kind in kinds.BROADCASTING:
            return any(self.least_rank(x, node) for x in node.inputs if x.is_tensor)
        return kind in GIVES_AXES and (kind != "aten::linear" or _has_matrix(self, node))

    def _infer_dtype(self, node: Node) -> None:
        first, dtype = node.inputs[0], None
        if _is_in_place(node):
            dtype = self.dtype_term(first, node)
        elif node.kind in DTYPE_RULES and first.is_tensor:
            dtype = DTYPE_RULES[node.kind](self, node)
        if dtype is not None:
            self._dtypes.terms[node.outputs[0]] = dtype
            if node.kind in kinds.WEIGHTED:
                self._dtypes.settle(first, node, dtype)

    def _learn(self, measure: Value, number: int, check: Node) -> None:
        source = measure.node
        if source.kind == "aten::dim":
            self._settle(self._ranks, source.inputs[0], check, number)
        elif source.kind == "prim::ListUnpack" and measure is source.outputs[-1]:
            if (size := source.inputs[0].made_by("aten::size")) and size.output.users == [source]:
                self._settle(self._widths, size.inputs[0], check, number)

    def _settle(self, shapes: _Property, value: Value, at: Node, fact: int) -> None:
        if not self._is_resized(value):
            shapes.settle(value, at, fact)

    def _is_resized(self, value: Value) -> bool:
        return not isinstance(value, Constant) and self._aliases.is_resized(value)


# A rule gives a property of a node's first result, or a tensor that has the same one, or None.
Rule = Callable[[TensorFacts, Node], Any]


def _same_rank(facts: TensorFacts, node: Node) -> int | Value | None:
    return facts.rank_term(node.inputs[0], node)


def _broadcast_rank(facts: TensorFacts, node: Node) -> int | Value | None:
    terms = {facts.rank_term(operand, node) for operand in node.inputs} - {0}
    known = [term for term in terms if isinstance(term, int)]
    if len(known) == len(terms):
        return max(known, default=0)
    return terms.pop() if len(terms) == 1 else None


def _linear_rank(facts: TensorFacts, node: Node) -> int | Value | None:
    """A vector as the weight takes an axis away."""
    return _same_rank(facts, node) if _has_matrix(facts, node) else None


def _joined_rank(facts: TensorFacts, node: Node) -> int | Value | None:
    """All must agree, as ``cat`` passes over an empty vector."""
    items = node.inputs[0].made_by("prim::ListConstruct")
    if items is None or any(user.kind != node.kind for user in items.output.users):
        return None
    terms = {facts.rank_term(item, node) for item in items.inputs}
    return terms.pop() if len(terms) == 1 else None


def _mean_rank(facts: TensorFacts, node: Node) -> int | Value | None:
    return _same_rank(facts, node) if _const(node, "keepdim") is True else None


def _listed_rank(facts: TensorFacts, node: Node) -> int | None:
    sizes = node.inputs[1]
    if isinstance(data := constant(sizes), list):
        return len(data)
    items = sizes.made_by("prim::ListConstruct")
    return len(items.inputs) if items and len(sizes.users) == 1 else None


def _flattened_rank(facts: TensorFacts, node: Node) -> int | None:
    start = _const(node, "start_dim")
    return start + 1 if _const(node, "end_dim") == -1 and isinstance(start, int) and start >= 0 else None


def _unsqueezed_rank(facts: TensorFacts, node: Node) -> int | None:
    rank = facts.rank(node.inputs[0], node)
    return None if rank is None else rank + 1


def _same_dtype(facts: TensorFacts, node: Node) -> torch.dtype | Value | None:
    """Unless the op is told another."""
    if node.has_arg("dtype") and node.const("dtype") is not None:
        return _given_dtype(facts, node)
    return facts.dtype_term(node.inputs[0], node)


def _given_dtype(facts: TensorFacts, node: Node) -> torch.dtype | None:
    code = _const(node, "dtype")
    return types.dtype_of_code(code) if isinstance(code, int) else None


def _float_dtype(facts: TensorFacts, node: Node) -> torch.dtype | None:
    """A float stays as it is beside real numbers and tensors of its own dtype. Others may be promoted."""
    dtype = _same_dtype(facts, node)
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        return None
    others = [operand for operand in node.inputs[1:] if types.may_promote(operand.type)]
    return dtype if all(facts.dtype(operand, node) == dtype for operand in others) else None


def _weight_dtype(facts: TensorFacts, node: Node) -> torch.dtype | None:
    weight = node.const("weight")
    return weight.dtype if isinstance(weight, torch.Tensor) else None


RANK_RULES: dict[str, Rule] = {
    **dict.fromkeys(kinds.KEEPS_RANK, _same_rank),
    **dict.fromkeys(kinds.BROADCASTING | {"aten::clamp"}, _broadcast_rank),
    **dict.fromkeys(kinds.aten("view reshape expand permute"), _listed_rank),
    "aten::linear": _linear_rank,
    "aten::cat": _joined_rank,
    "aten::mean": _mean_rank,
    "aten::flatten": _flattened_rank,
    "aten::unsqueeze": _unsqueezed_rank,
}
DTYPE_RULES: dict[str, Rule] = {
    **dict.fromkeys(kinds.ACTIVATIONS | kinds.BROADCASTING | {"aten::mean"}, _float_dtype),
    **dict.fromkeys(kinds.KEEPS_DTYPE, _same_dtype),
    **dict.fromkeys(kinds.WEIGHTED, _weight_dtype),
    "aten::to": _given_dtype,
}


def _is_in_place(node: Node) -> bool:
    is_torchs = node.kind.startswith("aten::") and node.inputs[0].is_tensor
    return is_torchs and kinds.functional(node.kind) != node.kind


def _has_matrix(facts: TensorFacts, linear: Node) -> bool:
    return facts.rank(linear.arg("weight"), linear) == 2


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
