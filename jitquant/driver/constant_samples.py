"""Notices calibration on placeholders, such as zeros. A result is right on those and on nothing else."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ..passes import Program
from ..passes.analysis import effects
from ..passes.ir import Node, types
from ..passes.ir.data import tensors_in
from ..passes.ops import table
from ..passes.ops.traits import Trait
from ..passes.quant.precision import Scheme
from ..passes.quant.statistics import operand_key
from ..runtime.calls import Call

_REMEDY = "so the ranges that it gave will not suit real input. Calibrate on typical inputs, or on none."


def constant_calibration(planned: Program, samples: Sequence[Call]) -> str | None:
    """What to tell the user, if the plan rests on calibration data that does not vary."""
    ranged = [d.name for d in planned.plan.quantized() if d.scheme is Scheme.STATIC or d.rescaled]
    if not (ranged and planned.statistics.shapes):
        return None
    if samples and _are_constant(samples):
        return f"The calibration data is constant, {_REMEDY}"
    nodes = planned.named_nodes()
    for name in ranged:
        if _saw_a_constant(planned, name, len(samples)) and _reads_an_argument(nodes[name]):
            return f"The calibration data is constant where {name} reads it, {_REMEDY}"
    return None


def _are_constant(samples: Sequence[Call]) -> bool:
    """Whether each argument holds one number, everywhere and in all samples."""
    arguments: dict[tuple[str, int], list[Tensor]] = defaultdict(list)
    for call in samples:
        for index, tensor in enumerate(tensors_in([call.args, call.kwargs])):
            if tensor.is_nested or tensor.layout != torch.strided:
                return False
            arguments[call.method, index] += [tensor] if tensor.numel() else []
    seen = [tensors for tensors in arguments.values() if tensors]
    is_even = all(bool((x == tensors[0].flatten()[0]).all()) for tensors in seen for x in tensors)
    return is_even and any(sum(x.numel() for x in tensors) > 1 for tensors in seen)


def _saw_a_constant(planned: Program, layer: str, sample_count: int) -> bool:
    """Whether each of the layer's input channels had one value, though it had room for more."""
    profile, run = (
        planned.statistics.channel_stats.get(operand_key(layer, 0)),
        planned.statistics.shapes.get(layer),
    )
    if profile is None or run is None or not torch.equal(profile.low, profile.high):
        return False
    return sample_count != 1 or math.prod(run.input_shape) > len(profile.low)


def _reads_an_argument(layer: Node) -> bool:
    """Whether values of the method's arguments reach the layer, other than through an earlier one."""
    pending, seen = [layer.inputs[0].node], set[Node]()
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if node.kind == "prim::Param" and node.block.owner is None:
            return True
        takes_a_shape = node.kind.endswith("_like") or node.kind.startswith("aten::new_")
        if not (takes_a_shape or table.has(node, Trait.WEIGHTED) or effects.reads_only_metadata(node)):
            sources = (*node.inputs, *(result for block in node.blocks for result in block.results))
            pending += [value.node for value in sources if types.is_mutable(value.type)]
    return False
