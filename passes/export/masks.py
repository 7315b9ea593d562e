"""Rewrites the ops with which transformers build their masks, where torch's exporter fails on them.

%d = diff(%x, 1, -1)              %d = %x[..., 1:] - %x[..., :-1]
%n = cumsum(ne(%d, 1), -1)        %n = cumsum(long(ne(%d, 1)), -1)
%a = all(%mask)                   %a = all(bool(%mask))
"""

import torch

from ..ir import Builder, Node, Value, constant
from ..ops import kinds
from ..program import Program

_COMPARISONS = kinds.aten("eq ne lt le gt ge")


def respell_mask_ops(program: Program) -> None:
    for node in program.walk():
        if node.kind == "aten::diff" and node.const("n") == 1 and not node.overload:
            node.replace_with(_differences(node))
        elif node.kind == "aten::cumsum" and node.inputs[0].made_by(*_COMPARISONS):
            _cast_operand(node, torch.int64)
        elif node.kind == "aten::all" and node.inputs[0].is_tensor:
            _cast_operand(node, torch.bool)


def _differences(diff: Node) -> Value:
    build, axis = Builder(diff), diff.arg("dim")
    parts = [diff.arg(name) for name in ("prepend", "self", "append")]
    x = build.op("aten::cat", [part for part in parts if constant(part) is not None], axis)
    later = build.op("aten::slice.Tensor", x, axis, 1)
    earlier = build.op("aten::slice.Tensor", x, axis, 0, -1)
    return build.op("aten::sub.Tensor", later, earlier)


def _cast_operand(node: Node, dtype: torch.dtype) -> None:
    node.set_input(0, Builder(node).op("aten::to.dtype", node.inputs[0], dtype))
