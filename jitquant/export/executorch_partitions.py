"""Finds out which ops of a lowered program XNNPACK runs, and which are left to ExecuTorch's own kernels."""

import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from ..passes.errors import ModelError

_DELEGATE = "executorch_call_delegate"
# ExecuTorch runs this one without a copy.
_VIEW = "aten::view_copy"
# Inside a partition, most of these only describe tensors.
_NO_WORK = ("quantized_decomposed::", "aten::clone")


class Op(NamedTuple):
    """An op's name, and how many elements it writes at the greatest sizes."""

    name: str
    elements: int


def _nodes(module: GraphModule) -> Iterator[Any]:
    """The calls, also those inside a ``torch.cond``."""
    for inner in module.modules():
        if isinstance(inner, GraphModule):
            yield from (node for node in inner.graph.nodes if node.op == "call_function")


def _tensor_ops(module: GraphModule) -> Iterator[tuple[Any, torch.Tensor]]:
    """Each op of the edge dialect, with its first result. Arithmetic on sizes is left out."""
    for node in _nodes(module):
        result = next(iter(tree_leaves(node.meta.get("val"))), None)
        if hasattr(node.target, "to_out_variant") and isinstance(result, torch.Tensor):
            yield node, result


def ops_of(module: GraphModule) -> list[Op]:
    """The ops outside any partition."""
    ops = []
    for node, result in _tensor_ops(module):
        name = node.target._schema.name
        sizes = (size if isinstance(size, int) else size.node.hint or 1 for size in result.shape)
        ops.append(Op(name, 0 if name == _VIEW else math.prod(sizes)))
    return ops


def partitions_of(module: GraphModule) -> list[list[Op]]:
    """The ops of each call of XNNPACK."""
    calls = (node for node in _nodes(module) if node.target.__name__ == _DELEGATE)
    lowered = (getattr(node.graph.owning_module, node.args[0].target) for node in calls)
    return [
        [op for op in ops_of(each.original_module.graph_module) if not op.name.startswith(_NO_WORK)]
        for each in lowered
    ]


def check_kernels(module: GraphModule, kernels: Collection[str]) -> None:
    """Refuse the first op outside a partition that has none of these kernels."""
    for node, _ in _tensor_ops(module):
        try:
            schema = node.target.to_out_variant()._schema
        except RuntimeError:
            schema = node.target._schema
        if f"{schema.name}.{schema.overload_name}" not in kernels:
            paths = ["forward", *(path for path, _ in node.meta.get("nn_module_stack", {}).values() if path)]
            raise ModelError(f"ExecuTorch has no kernel for {schema.name} in {paths[-1]}.")
