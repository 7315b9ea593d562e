"""Rewrites the embedding bags that take a mean or a maximum, on which torch's exporter and torch differ."""

import torch
from torch import Tensor

from ..ir import Builder, Constant
from ..program import Program

_SUM = 0


def respell_bags(program: Program) -> None:
    """An empty bag gives zeros, and the last bag ends where the indices do."""
    for node in program.walk():
        if node.kind != "aten::embedding_bag" or node.const("mode") == _SUM:
            continue
        starts = Builder(node).inline(_starts, node.arg("offsets"), node.arg("include_last_offset"))
        node.set_arg("offsets", starts)
        node.set_arg("include_last_offset", Constant(False))
        bags, users = node.outputs[0], node.outputs[0].users
        zeroed = Builder.after(node).inline(_zeroed, bags, node.arg("indices"), node.arg("offsets"))
        bags.replace_uses(zeroed, users)


def _starts(offsets: Tensor, has_last: bool) -> Tensor:
    return offsets[:-1] if has_last else offsets


def _zeroed(bags: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
    ends = torch.cat([offsets[1:].long(), torch.tensor([indices.size(0)])])
    return torch.where((ends > offsets.long()).unsqueeze(1), bags, torch.zeros_like(bags))
