"""Spells a mixture of experts as one linear layer for each expert, so that its weights can be quantized.

%y = _grouped_mm(%x, W, %ends)        %y0 = If(%end0 > 0): linear(%x[:%end0], W[0].t()), else: no rows
                                      ...
                                      %y = cat([%y0, ...])
"""

import functools

import torch
from torch import Tensor

from ..ir import Builder, Constant, Node, Value
from ..program import Program


def split_experts(program: Program) -> bool:
    """Replace each grouped matmul by stacked weights with linear layers."""
    products = list(filter(_has_stacked_weights, program.walk()))
    for product in products:
        _split(product)
    return bool(products)


def is_expert(layer: Node) -> bool:
    """Whether the data decides which rows a layer gets, as it does for those that this pass makes."""
    rows = layer.inputs[0].made_by("aten::slice")
    end = rows.arg("end").made_by("aten::__getitem__") if rows else None
    return end is not None and end.inputs[0].made_by("prim::tolist") is not None


def _has_stacked_weights(node: Node) -> bool:
    if node.kind != "aten::_grouped_mm" or (node.const("bias"), node.const("out_dtype")) != (None, None):
        return False
    stacked = node.const("mat2")
    return isinstance(stacked, Tensor) and stacked.dim() == 3 and node.const("offs") is not None


def _split(product: Node) -> None:
    build, x, stacked = Builder(product), product.inputs[0], product.const("mat2")
    ends = build.inline(_as_list, product.arg("offs"))
    no_rows = build.op("aten::new_zeros", x, [0, stacked.size(2)])

    def expert(start: Value, end: Value, weight: Tensor, inner: Builder) -> Value:
        return inner.op("aten::linear", inner.op("aten::slice.Tensor", x, 0, start, end), weight)

    start: Value = Constant(0)
    parts = []
    for index, matrix in enumerate(stacked):
        end = build.inline(_item, ends, index)
        layer = functools.partial(expert, start, end, matrix.t().contiguous())
        parts.append(build.choose(build.op("aten::gt.int", end, start), layer, lambda _: no_rows))
        start = end
    product.replace_with(build.op("aten::cat", [*parts, build.inline(_rest, x, no_rows, start)]))


def _as_list(ends: Tensor) -> list[int]:
    listed: list[int] = ends.to(torch.long).tolist()
    return listed


def _item(items: list[int], index: int) -> int:
    return items[index]


def _rest(x: Tensor, no_rows: Tensor, end: int) -> Tensor:
    """The rows that go to no expert."""
    return no_rows.new_zeros([x.size(0) - end, no_rows.size(1)])
