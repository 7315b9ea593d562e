"""Rules that infer an op's multiply-adds, and the rank, dtype and features of its first result.

A rule must hold for every input on which the op does not raise. Where it cannot be sure, it gives None.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ..ir import Constant, Node, Value, constant, types
from ..quant.statistics import OpShapes
from . import geometry


class Facts(Protocol):
    """What is known of the tensors before a node. A term is a property, or a tensor that has the same one."""

    def rank(self, value: Value, at: Node) -> int | None: ...

    def rank_term(self, value: Value, at: Node) -> int | Value | None: ...

    def dtype(self, value: Value, at: Node) -> torch.dtype | None: ...

    def dtype_term(self, value: Value, at: Node) -> torch.dtype | Value: ...


@dataclass(frozen=True)
class Features:
    """An axis of ``size`` features, then ``axes`` spatial ones, none of which is empty.

    With spatial axes, at most a batch axis comes first.
    """

    size: int
    axes: int = 0


Proved = Mapping[Value, Features]
RankRule = Callable[[Facts, Node], int | Value | None]
DtypeRule = Callable[[Facts, Node], torch.dtype | Value | None]
FeaturesRule = Callable[[Proved, Node], Features | None]
WorkRule = Callable[[Node, OpShapes], int]


def same_rank(facts: Facts, node: Node) -> int | Value | None:
    return facts.rank_term(node.inputs[0], node)


def broadcast_rank(facts: Facts, node: Node) -> int | Value | None:
    terms = {facts.rank_term(operand, node) for operand in node.inputs} - {0}
    known = [term for term in terms if isinstance(term, int)]
    if len(known) == len(terms):
        return max(known, default=0)
    return terms.pop() if len(terms) == 1 else None


def linear_rank(facts: Facts, node: Node) -> int | Value | None:
    """The rank of the input, unless the weight may be a vector, which takes an axis away."""
    return same_rank(facts, node) if has_matrix(facts, node) else None


def joined_rank(facts: Facts, node: Node) -> int | Value | None:
    """The rank that all items have. One item's is not enough, as ``cat`` skips an empty vector."""
    items = node.inputs[0].made_by("prim::ListConstruct")
    if items is None or any(user.kind != node.kind for user in items.output.users):
        return None
    terms = {facts.rank_term(item, node) for item in items.inputs}
    return terms.pop() if len(terms) == 1 else None


def mean_rank(facts: Facts, node: Node) -> int | Value | None:
    return same_rank(facts, node) if _const(node, "keepdim") is True else None


def listed_rank(facts: Facts, node: Node) -> int | None:
    sizes = node.inputs[1]
    if isinstance(data := constant(sizes), list):
        return len(data)
    items = sizes.made_by("prim::ListConstruct")
    return len(items.inputs) if items and len(sizes.users) == 1 else None


def flattened_rank(facts: Facts, node: Node) -> int | None:
    start = _const(node, "start_dim")
    return start + 1 if _const(node, "end_dim") == -1 and isinstance(start, int) and start >= 0 else None


def unsqueezed_rank(facts: Facts, node: Node) -> int | None:
    rank = facts.rank(node.inputs[0], node)
    return None if rank is None else rank + 1


def same_dtype(facts: Facts, node: Node) -> torch.dtype | Value | None:
    """The dtype of the first operand, unless the op is told another."""
    if node.has_arg("dtype") and node.const("dtype") is not None:
        return given_dtype(facts, node)
    return facts.dtype_term(node.inputs[0], node)


def given_dtype(facts: Facts, node: Node) -> torch.dtype | None:
    code = _const(node, "dtype")
    return types.dtype_of_code(code) if isinstance(code, int) else None


def float_dtype(facts: Facts, node: Node) -> torch.dtype | None:
    """The first operand's float dtype, if no other operand may promote it."""
    dtype = same_dtype(facts, node)
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        return None
    others = [operand for operand in node.inputs[1:] if types.may_promote(operand.type)]
    return dtype if all(facts.dtype(operand, node) == dtype for operand in others) else None


def weight_dtype(facts: Facts, node: Node) -> torch.dtype | None:
    weight = node.const("weight")
    return weight.dtype if isinstance(weight, torch.Tensor) else None


def same_features(proved: Proved, node: Node) -> Features | None:
    return proved.get(node.inputs[0])


def layer_features(proved: Proved, node: Node) -> Features | None:
    shape = geometry.weight_shape(node)
    return Features(shape[0], len(shape) - 2) if shape and len(shape) > 1 else None


def normalized_features(proved: Proved, node: Node) -> Features | None:
    sizes = node.const("normalized_shape")
    return Features(sizes[-1]) if isinstance(sizes, list) else same_features(proved, node)


def resampled_features(proved: Proved, node: Node) -> Features | None:
    first = same_features(proved, node)
    return first if first and first.axes == geometry.spatial_axes(node) else None


def broadcast_features(proved: Proved, node: Node) -> Features | None:
    first = same_features(proved, node)
    tensors = [x for x in node.inputs if x.is_tensor and not _is_scalar(x)]
    return first if all(proved.get(x) == first for x in tensors) else None


def matmul_work(node: Node, shapes: OpShapes) -> int:
    return shapes.elements * shapes.input_shape[-1]


def attention_work(node: Node, shapes: OpShapes) -> int:
    return 2 * shapes.elements * shapes.shape[-2]


def convolution_work(node: Node, shapes: OpShapes) -> int:
    return shapes.elements * _filter_size(node)


def transposed_work(node: Node, shapes: OpShapes) -> int:
    return math.prod(shapes.input_shape) * _filter_size(node)


def no_work(node: Node, shapes: OpShapes) -> int:
    return 0


def has_matrix(facts: Facts, linear: Node) -> bool:
    return facts.rank(linear.arg("weight"), linear) == 2


def _filter_size(conv: Node) -> int:
    """The number of weights in one slice of a constant weight, and 0 for any other."""
    weight = conv.const("weight")
    return math.prod(weight.shape[1:]) if isinstance(weight, torch.Tensor) and weight.dim() > 1 else 0


def _is_scalar(tensor: Value) -> bool:
    return isinstance(tensor, Constant) and tensor.data.dim() == 0


def _const(node: Node, name: str) -> Any:
    return node.const(name) if node.has_arg(name) else ...
