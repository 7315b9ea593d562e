"""Finds what a value of a trace is computed from: the input's values, or only sizes and constants."""

from dataclasses import dataclass, field

import torch

from ..passes.analysis.flow import closure
from ..passes.ir import Constant, Value, constant

_SIZES = ("aten::size", "aten::numel")
# These tensors may be filled in through a view, so they count as data whatever they were made from.
_FACTORIES = ("aten::new_", "aten::zeros", "aten::ones", "aten::empty", "aten::full")


@dataclass
class Sources:
    """``has_limit`` is set if a constant over 1 is among the sources, such as a maximum length."""

    has_data: bool = False
    has_limit: bool = False
    sizes: list[Value] = field(default_factory=list)


def sources_of(value: Value) -> Sources:
    found, pending, seen = Sources(), [value], set[Value]()
    while pending:
        if (value := pending.pop()) in seen or isinstance(value, Constant):
            continue
        seen.add(value)
        if value.made_by(*_SIZES):
            found.sizes.append(value)
        elif value.made_by("prim::Param") or value.node.blocks or value.node.kind.startswith(_FACTORIES):
            return Sources(has_data=True)
        else:
            pending += value.node.inputs
            found.has_limit |= any(map(_is_limit, value.node.inputs[:2]))
    return found


def depends_on_weights(value: Value) -> bool:
    """Whether a layer's result, or its size, goes into this value."""
    tensors = [constant(source) for source in closure([value], lambda each: each.node.inputs)]
    floats = [x for x in tensors if isinstance(x, torch.Tensor) and x.is_floating_point()]
    return any(sum(size > 1 for size in x.shape) > 1 for x in floats)


def _is_limit(value: Value) -> bool:
    data = constant(value)
    if isinstance(data, torch.Tensor) and data.dim() == 0:
        data = data.item()
    return isinstance(data, int | float) and data > 1
