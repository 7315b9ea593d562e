"""Decomposes attention into the few ops that ONNX Runtime is quick at.

Torch's exporter scales both the queries and the keys, converts the mask in each layer, and searches all
the scores for NaN. Here a mask is prepared once, and the scale is one that the runtime folds into a matmul.
"""

import math
from collections.abc import Hashable

import torch
from torch import Tensor

from ..analysis.aliasing import Aliases
from ..ir import Builder, Node, Value, constant
from ..ops.composite_table import unpacked
from ..program import Program


def write_out_attention(program: Program) -> None:
    """Replace ``scaled_dot_product_attention``, except in its rarer forms, which are left to the exporter."""
    aliases, masks = Aliases(program), dict[Hashable, list[Value]]()
    for node in filter(_is_plain_attention, list(program.walk())):
        build, mask = Builder(node), node.arg("attn_mask")
        scores = _scores(build, node)
        if constant(mask) is None:
            node.replace_with(build.inline(_mixed, scores, node.arg("value")))
            continue
        key = node if aliases.is_written(mask) else (mask, node.block)
        if key not in masks:
            masks[key] = unpacked(build, build.inline(_prepared, mask, node.arg("query")))
        bias, sees_a_key = masks[key]
        mixed = build.inline(_mixed, build.op("aten::add.Tensor", scores, bias), node.arg("value"))
        node.replace_with(build.op("aten::mul.Tensor", mixed, sees_a_key))


def _is_plain_attention(node: Node) -> bool:
    if node.kind != "aten::scaled_dot_product_attention" or node.const("scale") is ...:
        return False
    has_known_mask = node.arg("attn_mask").is_tensor or node.const("attn_mask") is None
    return has_known_mask and all(node.const(name) == 0 for name in ("dropout_p", "is_causal", "enable_gqa"))


def _scores(build: Builder, node: Node) -> Value:
    query, key = node.arg("query"), node.arg("key")
    scores = build.op("aten::matmul", query, build.op("aten::transpose.int", key, -1, -2))
    if node.const("scale") is None:
        return build.inline(_scaled_by_width, scores, query)
    return build.op("aten::mul.Scalar", scores, node.arg("scale"))


def _scaled_by_width(products: Tensor, query: Tensor) -> Tensor:
    return products / torch.tensor(query.size(-1)).float().sqrt().type_as(query)


def _mixed(scores: Tensor, value: Tensor) -> Tensor:
    return torch.softmax(scores, -1) @ value


def _prepared(mask: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
    """The mask as a term for the scores, and a factor that gives zeros for a query that sees no key."""
    bias = mask if mask.is_floating_point() else torch.where(mask, 0.0, -math.inf)
    sees_a_key = bias.amax([-1], keepdim=True) > -math.inf
    return torch.where(sees_a_key, bias, 0.0).type_as(query), sees_a_key.type_as(query)
