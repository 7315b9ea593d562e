"""Stores weights of 4 and 16 bits in fewer bytes than the float32 that a reference graph holds them in.

    %y = linear(%x, float32[...])       %w = dequantize_per_channel_group(int8[...], scales, zero_points, ...)
                                        %y = linear(%x, %w)

The integers are recovered from the floats. A weight that does not fit any of the formats stays as it is.
"""

from collections.abc import Collection, Hashable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ir import Builder, Constant, Value, constant
from ..ir.data import identity
from ..ops import table
from ..program import Program
from ..quant.formats import FLOAT16, WeightFormat

# How far from an integer a value may lie, in units of the scale.
_TOLERANCE = 1e-3

# A weight's stored tensor, then any scales and zero points, and the format that those are for.
_Stored = tuple[tuple[Tensor, ...], WeightFormat]


def use_narrow_weights(program: Program, formats: Collection[WeightFormat]) -> None:
    """``formats`` are those that the program's weights were quantized to."""
    recovered: dict[Hashable, _Stored | None] = {}
    for node in program.walk():
        op_def = table.lookup(node)
        for name in op_def.weights if op_def and op_def.operands else ():
            weight = constant(node.arg(name))
            if isinstance(weight, Tensor) and weight.dtype == torch.float32 and weight.dim() > 1:
                if identity(weight) not in recovered:
                    recovered[identity(weight)] = _recovered(weight.detach(), formats)
                if stored := recovered[identity(weight)]:
                    node.set_arg(name, _dequantized(Builder(node), *stored, weight.shape[1]))


def _recovered(weight: Tensor, formats: Collection[WeightFormat]) -> _Stored | None:
    for format in formats:
        if format.group_size and weight.dim() == 2 and (parts := _in_groups(weight, format)):
            return parts, format
    is_half = FLOAT16 in formats and torch.equal(weight.half().float(), weight)
    return ((weight.half(),), FLOAT16) if is_half else None


def _in_groups(weight: Tensor, format: WeightFormat) -> tuple[Tensor, ...] | None:
    """Signed integers with each group's scale and zero point, if every group has evenly spaced values."""
    size, top = format.group_size or 1, 2**format.bits - 1
    groups = F.pad(weight, (0, -weight.shape[1] % size), mode="replicate").view(-1, size)
    low, high = groups.aminmax(dim=1, keepdim=True)
    scale, pending = torch.ones_like(low), (high > low).flatten().nonzero().flatten()
    # A group need not hold its least and its greatest integer, so its range may span fewer steps.
    for steps in range(top, 0, -1):
        scale[pending] = (high - low)[pending] / steps
        scaled = (groups[pending] - low[pending]) / scale[pending]
        pending = pending[(scaled - scaled.round()).abs().amax(1) > _TOLERANCE]
    if len(pending):
        return None
    bottom = -(top + 1) // 2
    qvalues = ((groups - low) / scale).round().add(bottom).to(torch.int8)
    return tuple(part.view(len(weight), -1) for part in (qvalues, scale, bottom - low / scale))


def _dequantized(build: Builder, parts: tuple[Tensor, ...], format: WeightFormat, width: int) -> Value:
    if format.is_float:
        return build.op("aten::to.dtype", Constant(parts[0]), torch.float32)
    limits = -(2 ** (format.bits - 1)), 2 ** (format.bits - 1) - 1
    settings = *limits, torch.int8, format.group_size, torch.float32
    weight = build.op("quantized_decomposed::dequantize_per_channel_group", *parts, *settings)
    return weight if parts[0].shape[1] == width else build.op("aten::narrow", weight, 1, 0, width)
