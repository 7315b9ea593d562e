"""The kernel that every target has for a user's custom module."""

from functools import partial

import torch
from torch import Tensor

from ..ir import Value
from ..program.custom_calls import _call
from .match import Match
from .target import Kernel, Target


def kernel(target: Target) -> Kernel:
    return Kernel("your quantized module", partial(_emit, target.conversions is not None))


def _emit(uses_uint8: bool, match: Match) -> Value:
    build, operands = match.build, [operand.value for operand in match.inputs]
    if uses_uint8:
        operands = [
            build.op(
                "aten::_make_per_tensor_quantized_tensor", x.value, x.qparams.scale, x.qparams.zero_point
            )
            for x in match.inputs
        ]
    result = _call(build, match.node, match.node.arg("quantized"), operands)
    result = build.inline(_as_observed, result, *match.output_args)
    return build.op("aten::int_repr", result) if uses_uint8 else result


def _as_observed(y: Tensor, scale: float, zero_point: int) -> Tensor:
    """The ops that follow were planned for these qparams, but the module is free to choose others."""
    if not y.is_quantized:
        raise RuntimeError("a static custom module must return a quantized tensor")
    if y.q_scale() != scale or y.q_zero_point() != zero_point:
        y = torch.ops.quantized.cat([y], 0, scale, zero_point)
    return y
