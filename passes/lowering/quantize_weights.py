"""Quantizes the weights of the ops in the plan."""

import copy
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from ..bridge import scratch_weights
from ..ir import Node
from ..ir.data import identity
from ..log import with_progress
from ..notices import notify
from ..ops import channel_axes, kinds, table
from ..ops.definition import Op
from ..planning.passes import target_of
from ..program import Program
from ..quant import observer_traits
from ..quant.formats import AFFINE_INT4, AFFINE_INT8, INT8, WeightFormat
from ..quant.mse_search import SearchedWeight
from ..quant.plan import Decision
from ..quant.precision import Scheme
from ..quant.qparams import QMAX, QParams
from ..quant.request import Request
from ..quant.rotation import RotatedWeight, Rotation
from ..quant.weight_limits import WeightLimits
from ..quant.weights import GroupedWeight, HalfWeight, QuantizedWeight, RowwiseEmbedding, Weight

_Weight = TypeVar("_Weight", bound=Weight)

_ACCUMULATOR_LIMIT = 2.0**30


def quantize_weights(program: Program) -> bool:
    """Quantize each op's weights to the plan's format. A weight that ops share is quantized once."""
    nodes, quantizer = program.named_nodes(), _WeightQuantizer(program)
    for decision in with_progress(program.plan.quantized(), "quantizing weights", program.settings.progress):
        node = nodes[decision.name]
        op_def = table.lookup(node)
        if op_def is not None and op_def.weights and decision.name not in program.weights:
            matrices = op_def.matrices(node)
            program.weights[decision.name] = [quantizer.quantize(m, node, op_def, decision) for m in matrices]
            scratch_weights.page_out()
    if names := quantizer.at_risk:
        notify(
            f"{len(names)} layer(s), such as {names[0]}, multiply full 8-bit activations by full 8-bit "
            "weights. On x86 CPUs without VNNI that can saturate and give wrong results. Use "
            "reduce_range=True for activations, as jitquant.get_default_qconfig() does, or use "
            "jitquant.quantize()."
        )
    return bool(quantizer.cache)


class _WeightQuantizer:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.cache: dict[Hashable, Any] = {}
        self.at_risk: list[str] = []

    def quantize(self, matrix: torch.Tensor, node: Node, op_def: Op, decision: Decision) -> Weight:
        wanted = decision.weight_format
        assert wanted is not None
        limits = target_of(self.program).weight_limits(op_def.name, decision.scheme, node)
        if wanted.is_float:
            return self.once(node, HalfWeight.of, matrix)
        if decision.precision.is_rotated:
            rotation = self.program.requests[decision.name].rotation or Rotation.plain(matrix.shape[1])
            return self.once(node, _rotated, matrix, rotation, wanted, limits)
        if wanted.searched:
            return self.once(node, SearchedWeight.of, matrix, wanted)
        if op_def.is_embedding and wanted in (AFFINE_INT8, AFFINE_INT4):
            return self.once(node, RowwiseEmbedding.of, matrix, wanted.bits)
        if wanted in (INT8, AFFINE_INT8):
            return self.quantize_int8(matrix, node, decision, limits)
        return self.once(node, GroupedWeight.of, matrix, wanted, limits.quant_max(wanted.bits))

    def once(
        self, node: Node, make: Callable[..., _Weight], matrix: torch.Tensor, *settings: Hashable
    ) -> _Weight:
        key = make, identity(matrix), settings
        if key not in self.cache:
            self.cache[key] = self.program.weight_cache.call(node.name, make, matrix, *settings)
        weight: _Weight = self.cache[key]
        return weight

    def quantize_int8(
        self, matrix: torch.Tensor, node: Node, decision: Decision, limits: WeightLimits
    ) -> QuantizedWeight:
        request = self.program.requests[decision.name]
        operand = self.program.plan.tensors[decision.inputs[0]].qparams if decision.inputs else None
        input_max = QMAX // 2 if request.reduce_range else QMAX
        if operand is not None:
            input_max = operand.top
        # A 7-bit qconfig does not allow for the 8-bit results of ops such as sigmoid.
        widen = limits.saturates and input_max > max(_declared_max(request), QMAX // 2)
        floor = _scale_floor(node, operand)
        groups = node.const("groups") if node.kind in kinds.TRANSPOSED_CONVOLUTIONS else None
        weight = self.once(node, _quantize_int8, matrix, groups, request.weight, widen, floor, limits)
        if limits.can_saturate(weight.levels, input_max):
            self.at_risk.append(decision.name)
        return weight


def _rotated(matrix: torch.Tensor, rotation: Rotation, wanted: WeightFormat, limits: WeightLimits) -> Weight:
    rotated = rotation.of_weight(matrix)
    if wanted.searched:
        return RotatedWeight(SearchedWeight.of(rotated, wanted, rotation.importance), rotation)
    scale = limits.finest_scale(rotated)
    return RotatedWeight(QuantizedWeight.of(rotated, scale, torch.zeros_like(scale), 0), rotation)


def _declared_max(request: Request) -> int:
    if request.scheme is not Scheme.STATIC or not request.from_qconfig:
        return QMAX
    return getattr(request.activation, "quant_max", None) or QMAX


def _quantize_int8(
    matrix: torch.Tensor,
    transposed_groups: int | None,
    observer: torch.jit.ScriptModule | None,
    widen: bool,
    floor: tuple[float, ...],
    limits: WeightLimits,
) -> QuantizedWeight:
    transposed = transposed_groups is not None
    if transposed_groups and limits.scales_transposed_outputs:
        return _quantize_transposed(matrix, transposed_groups, observer, floor, limits)
    if observer is None:
        scale, axis = limits.finest_scale(matrix), None if transposed else 0
        zero_point = torch.zeros_like(scale)
    else:
        scale, zero_point, axis = _observe(observer, matrix)
    axis = axis if limits.channel_scales else None
    floors = [limits.finest_scale(matrix)] if widen else []
    if floor:
        floors.append(torch.tensor(floor))
    for least in floors:
        scale = torch.maximum(scale, least if axis == 0 and not transposed else least.max())
    if axis is None:
        scale, zero_point = scale.max(), zero_point.reshape(-1)[0]
    return QuantizedWeight.of(matrix, scale, zero_point, axis)


def _quantize_transposed(
    matrix: torch.Tensor,
    groups: int,
    observer: torch.jit.ScriptModule | None,
    floor: tuple[float, ...],
    limits: WeightLimits,
) -> QuantizedWeight:
    """The weight with a scale for each index of axis 1, which is an output channel of each group."""
    if observer is None:
        scale = limits.finest_scale(channel_axes.untransposed(matrix.detach(), groups))
    else:
        scale = _observe(observer, matrix)[0].max().expand(groups * matrix.shape[1])
    if floor:
        scale = torch.maximum(scale, torch.tensor(floor))
    scale = scale.reshape(groups, -1).amax(0)
    return QuantizedWeight.of(matrix, scale, torch.zeros_like(scale), 1)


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
    """The least weight scales at which the bias fits the 32-bit accumulator, or () if it always fits."""
    if operand is None or not isinstance(bias := node.const("bias"), torch.Tensor):
        return ()
    floor = bias.detach().abs().float() / (operand.scale * _ACCUMULATOR_LIMIT)
    weight = node.const("weight").detach()
    finest = weight.flatten(1).abs().amax(1) / 128
    if node.kind in kinds.TRANSPOSED_CONVOLUTIONS:
        finest = finest.min()
    return tuple(floor.tolist()) if bool((floor > finest).any()) else ()
