"""Rewrites the conditions that torch's exporter lacks, or would turn into elementwise comparisons.

%c = _is_all_true(%x)             %c = all(%x)
%c = eq(size(%x), [2, 3])         %c = whether the lengths and all the items are equal
%c = __contains__([2, 3], %n)     %c = any(tensor([2, 3]) == %n)
"""

import torch
from torch import Tensor

from ..ir import Builder, Node, Value
from ..program import Program


def respell_conditions(program: Program) -> None:
    for node in program.walk():
        if (rewritten := _rewritten(node)) is not None:
            node.replace_with(rewritten)


def _rewritten(node: Node) -> Value | None:
    build = Builder(node)
    match node.kind, node.overload:
        case "aten::_is_all_true", _:
            return build.op("aten::all", node.inputs[0])
        case "aten::_is_any_true", _:
            return build.op("aten::any", node.inputs[0])
        case "aten::eq", "int_list":
            return build.inline(_same_lists, *node.inputs)
        case "aten::ne", "int_list":
            return build.op("aten::__not__", build.inline(_same_lists, *node.inputs))
        case "aten::__contains__", "int_list":
            return build.inline(_contains, *node.inputs)
        case "aten::equal", "":
            return build.inline(_same_tensors, *node.inputs)
    return None


def _same_items(first: Tensor, second: Tensor) -> Tensor:
    # Joined in both orders, two vectors have one length, so that the comparison cannot fail.
    differences = (torch.cat([first, second]) != torch.cat([second, first])).long().sum()
    return differences + (first.numel() - second.numel()) * (first.numel() - second.numel()) == 0


def _same_lists(first: list[int], second: list[int]) -> bool:
    return bool(_same_items(torch.tensor(first, dtype=torch.long), torch.tensor(second, dtype=torch.long)))


def _same_tensors(first: Tensor, second: Tensor) -> bool:
    same_shapes = _same_items(torch.tensor(first.size()).long(), torch.tensor(second.size()).long())
    return bool(same_shapes & _same_items(first.reshape([-1]), second.reshape([-1])))


def _contains(items: list[int], item: int) -> bool:
    return bool((torch.tensor(items, dtype=torch.long) == item).long().sum() > 0)
