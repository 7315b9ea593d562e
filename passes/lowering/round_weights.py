"""Rounds the weights of the ops that the plan quantizes."""

import copy
import warnings
from collections.abc import Hashable

import torch

from ..errors import JitquantWarning
from ..ir import Node
from ..ir.data import identity
from ..ops import kinds, table
from ..planning.passes import target_of
from ..program import Program
from ..quant import observer_traits
from ..quant.qparams import LEVELS, SMALLEST_SCALE, QParams
from ..quant.request import Request, Scheme
from ..quant.weights import WEIGHT_LIMIT, HalfWeight, QuantizedWeight, RowwiseTable, Weight, pair_bound

_ACCUMULATOR_LIMIT = 2.0**30
_PAIR_LIMIT = 2**15 - 1


def quantize_weights(program: Program) -> bool:
    """Round each quantized op's weights. A weight that ops share is rounded once."""
    nodes, target = program.named_nodes(), target_of(program)
    saturates = target.saturates
    rounded: dict[Hashable, Weight] = {}
    at_risk = []
    for decision in program.plan.quantized():
        node, request = nodes[decision.name], program.requests[decision.name]
        entry = table.lookup(node)
        if entry is None or not entry.weights or decision.name in program.weights:
            continue
        operand = program.plan.sites[decision.inputs[0]].qparams if decision.inputs else None
        program.weights[decision.name] = []
        for matrix in entry.matrices(node):
            if decision.scheme is Scheme.WEIGHT_ONLY:
                key: Hashable = (identity(matrix), request.bits)
                weight = rounded.get(key) or RowwiseTable.of(matrix, request.bits)
            elif decision.scheme is Scheme.FLOAT16:
                key = (identity(matrix), decision.scheme)
                weight = rounded.get(key) or HalfWeight.of(matrix)
            else:
                top = operand.top if operand else LEVELS // (2 if request.reduce_range else 1)
                # A 7-bit qconfig did not reckon with the full-range results of sigmoid and the like.
                widen = saturates and top > max(_declared_top(request), LEVELS // 2)
                floor = _scale_floor(node, operand)
                per_channel = target.kernels[entry.name, decision.scheme].channel_scales
                key = (identity(matrix), id(request.weight), widen, floor, per_channel)
                weight = rounded.get(key) or _round(node, matrix, request, widen, floor, per_channel)
                assert isinstance(weight, QuantizedWeight)
                if saturates and top * float(pair_bound(weight.levels.float()).max()) > _PAIR_LIMIT:
                    at_risk.append(decision.name)
            rounded[key] = weight
            program.weights[decision.name].append(weight)
    if at_risk:
        _warn_of_saturation(at_risk)
    return bool(rounded)


def _declared_top(request: Request) -> int:
    if request.scheme is not Scheme.STATIC or not request.literal:
        return LEVELS
    return getattr(request.activation, "quant_max", None) or LEVELS


def _round(
    node: Node,
    matrix: torch.Tensor,
    request: Request,
    widen: bool,
    floor: tuple[float, ...],
    per_channel: bool,
) -> QuantizedWeight:
    transposed = node.kind in kinds.TRANSPOSED_CONVOLUTIONS
    if request.weight is None:
        scale, axis = safe_scale(matrix), None if transposed else 0
        zero_point = torch.zeros_like(scale)
    else:
        scale, zero_point, axis = _observe(request.weight, matrix)
    axis = axis if per_channel else None
    floors = [safe_scale(matrix)] if widen else []
    for least in floors + ([torch.tensor(floor)] if floor else []):
        scale = torch.maximum(scale, least if axis == 0 and not transposed else least.max())
    if axis is None:
        scale, zero_point = scale.max(), zero_point.reshape(-1)[0]
    return QuantizedWeight.of(matrix, scale, zero_point, axis)


def safe_scale(matrix: torch.Tensor) -> torch.Tensor:
    """Per output channel, the finest scale at which full 8-bit activations cannot saturate."""
    bound = pair_bound(matrix)
    # An empty channel takes any scale; a tiny one would overflow the bias.
    return (
        torch.where(bound > 0, bound, bound.max().clamp(min=SMALLEST_SCALE))
        .div_(WEIGHT_LIMIT)
        .clamp_(min=1e-30)
    )


def _observe(
    prototype: torch.jit.ScriptModule, matrix: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, int | None]:
    observer = copy.deepcopy(prototype)
    observer(matrix.detach().float())
    scale, zero_point = observer.calculate_qparams()
    axis = observer_traits.channel_axis(observer) if scale.numel() > 1 else None
    # The x86 kernels pack only signed weights.
    unsigned = observer_traits.dtype(observer) in (torch.quint8, torch.uint8)
    return scale.float(), zero_point - (128 if unsigned else 0), None if axis is None else axis % matrix.dim()


def _scale_floor(node: Node, operand: QParams | None) -> tuple[float, ...]:
    """The least weight scales at which the bias fits the 32-bit accumulator, if any is in doubt."""
    if operand is None or not isinstance(bias := node.const("bias"), torch.Tensor):
        return ()
    floor = bias.detach().abs().float() / (operand.scale * _ACCUMULATOR_LIMIT)
    weight = node.const("weight").detach()
    finest = weight.flatten(1).abs().amax(1) / 128
    if node.kind in kinds.TRANSPOSED_CONVOLUTIONS:
        finest = finest.min()
    return tuple(floor.tolist()) if bool((floor > finest).any()) else ()


def _warn_of_saturation(names: list[str]) -> None:
    warnings.warn(
        f"{len(names)} layer(s), such as {names[0]}, multiply full 8-bit activations by full 8-bit "
        "weights. On x86 CPUs without VNNI that can saturate and give wrong results. Use "
        "reduce_range=True for activations, as jitquant.get_default_qconfig() does, or use "
        "jitquant.quantize().",
        JitquantWarning,
        stacklevel=2,
    )
