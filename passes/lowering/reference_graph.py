"""Writes the plan into the graph as quantize/dequantize pairs around float ops.

    %y = aten::linear(%x, W, b)       %1 = dequantize(quantize(%x, ...))
    %z = aten::relu(%y)               %y = aten::linear(%1, dequantize(W8), b)
                                      %z = dequantize(quantize(aten::relu(%y), ...))

This reference graph defines what every target must compute. Quantized ops work in float32, and
other float dtypes are cast at the edges.
"""

from typing import Any

import torch

from ..backend import input_checks, per_row, per_sample
from ..bridge import scratch_weights
from ..ir import Builder, Constant, Node, Role, Value
from ..ops import geometry, table, winograd
from ..ops.definition import Op, results
from ..ops.traits import Trait
from ..program import Program
from ..quant.mse_search import SearchedWeight
from ..quant.plan import Decision
from ..quant.precision import Precision, Scheme
from ..quant.rotation import RotatedWeight
from ..quant.weights import QuantizedWeight, Weight
from . import fallbacks


def insert_quantization(program: Program) -> bool:
    """Put quantize and dequantize ops around each op that the plan quantizes."""
    writer = _Writer(program)
    for decision in program.plan.quantized():
        writer.write(decision)
    return bool(program.plan.quantized())


class _Writer:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.nodes = program.named_nodes()
        self.tensors = program.plan.tensors
        self.read_keys = {key for decision in program.plan.quantized() for key in decision.inputs}
        # The float32 result of a dequantize, for the value that other users see.
        self.dequantize_results: dict[tuple[Value, str], Value] = {}
        self.stored: dict[Weight, Constant] = {}
        count = sum(weight.shape.numel() for weight in program.weight_uses())
        self.saves_memory = count >= scratch_weights.LARGE

    def write(self, decision: Decision) -> None:
        group = [self.nodes[name] for name in (decision.name, *decision.fused)]
        head, op_def = group[0], table.describe(group[0])
        matrices = op_def.matrices(head)
        dtype = matrices[0].dtype if matrices else torch.float32
        if decision.scheme is Scheme.STATIC:
            self.quantize_operands(group, decision.inputs)
        elif op_def.operands:
            self.convert_operand(head, dtype, decision)
        self.replace_weights(head, op_def)
        if decision.precision is Precision.WINOGRAD:
            (weight,), qparams = self.program.weights[decision.name], self.tensors[decision.inputs[0]].qparams
            assert isinstance(weight, QuantizedWeight)
            winograd.mark(head, qparams.scale, weight.levels, weight.scale)
        for result in results(group[-1]):
            self.quantize_result(result, group, decision, dtype)

    def quantize_operands(self, group: list[Node], keys: list[str]) -> None:
        pending, internal = iter(keys), {node.outputs[0] for node in group}
        for node in group:
            op_def = table.describe(node)
            # The other operand of a float epilogue has no qparams, and stays in float.
            operands = [
                self.quantize_operand(value, key, node)
                if value not in internal and (key := next(pending, None))
                else value
                for value in op_def.activations(node)
            ]
            op_def.set_activations(node, operands)

    def quantize_operand(self, value: Value, key: str, user: Node) -> Value:
        known = self.dequantize_results.get((value, key))
        if known is None or known.node.block not in user.block.scopes():
            build = Builder(user)
            as_float = self.as_float(build, value, getattr(torch, self.tensors[key].dtype), user)
            known = self.dequantize_results[value, key] = self.round_trip(build, as_float, key)
        return known

    def as_float(self, build: Builder, value: Value, dtype: torch.dtype, user: Node) -> Value:
        """The operand in float32. The cast takes any dtype, whereas a layer takes only its weight's."""
        target = self.program.target
        if dtype != torch.float32 and table.has(user, Trait.WEIGHTED) and target and target.lowers:
            build.inline(input_checks.check_dtype, value, dtype)
        return _cast(build, value, dtype, torch.float32)

    def round_trip(self, build: Builder, value: Value, key: str) -> Value:
        qparams = self.tensors[key].qparams
        if qparams.channels is not None:
            axis, scales, zero_points = qparams.channels
            return build.inline(_round_channels, value, torch.tensor(scales), torch.tensor(zero_points), axis)
        qx = build.op("aten::quantize_per_tensor", value, qparams.scale, qparams.zero_point, torch.quint8)
        qx.node.role = Role.QUANTIZE
        return build.op("aten::dequantize.self", qx)

    def convert_operand(self, head: Node, dtype: torch.dtype, decision: Decision) -> None:
        build = Builder(head)
        operand = self.as_float(build, head.inputs[0], dtype, head)
        if decision.scheme is Scheme.DYNAMIC:
            target = self.program.target
            if table.has(head, Trait.DYNAMIC_PER_SAMPLE) and target is not None and not target.lowers:
                # Dividing by the scales would make floats of integers. A kernel checks this itself.
                input_checks.require_float32(build, operand)
            before = head.prev
            operand = self.quantize_dynamically(build, operand, head)
            # A kernel quantizes its input itself, and lowering finds that input by this role.
            before.next.role, before.next.serves = Role.DYNAMIC_QUANTIZE, head.name
        head.set_input(0, operand)

    def quantize_dynamically(self, build: Builder, x: Value, head: Node) -> Value:
        request, target, op_def = self.program.requests[head.name], self.program.target, table.describe(head)
        in_float = target is not None and target.simulates_in_float
        if op_def.has(Trait.DYNAMIC_PER_SAMPLE):
            return per_sample.round_trip(build, x, geometry.spatial_axes(head), in_float)
        weight = next(iter(self.program.weights.get(head.name, ())), None)
        rotation = weight.rotation if isinstance(weight, RotatedWeight) else None
        if (rotation and in_float) or (target and target.takes_rows(op_def.name, Scheme.DYNAMIC)):
            return per_row.symmetric_round_trip(build, x, rotation)
        if request.precision.is_per_row:
            return per_row.round_trip(build, x, rotation)
        return build.inline(_round_dynamically, x, request.reduce_range)

    def replace_weights(self, head: Node, op_def: Op) -> None:
        build, weights = Builder(head), iter(self.program.weights.get(head.name, ()))

        def convert(tensor: torch.Tensor) -> Any:
            if tensor.dim() < 2:
                return tensor
            weight = next(weights)
            # The layer's input has been rotated to match this weight.
            if isinstance(weight, RotatedWeight) and op_def.operands:
                weight = weight.quantized
            return self.dequantized(build, weight)

        for name in op_def.weights:
            data = head.const(name)
            converted = list(map(convert, data)) if isinstance(data, list) else convert(data)
            head.set_arg(name, build.value(converted))
        for index, value in enumerate(head.inputs):
            if isinstance(value, Constant) and value.is_tensor and index not in op_def.operands:
                if value.data.is_floating_point() and value.data.dtype != torch.float32:
                    head.set_input(index, Constant(value.data.detach().float()))

    def dequantized(self, build: Builder, weight: Weight) -> Value:
        in_float = self.program.target is not None and self.program.target.simulates_in_float
        if in_float and self.saves_memory and (matrix := _dequantized_in_each_call(build, weight)):
            return matrix
        if weight not in self.stored:
            self.stored[weight] = Constant(weight.dequantize() if in_float else weight.stored())
        if self.stored[weight].data.is_quantized:
            return build.op("aten::dequantize.self", self.stored[weight])
        return _cast(build, self.stored[weight], self.stored[weight].data.dtype, torch.float32)

    def quantize_result(
        self, result: Value, group: list[Node], decision: Decision, dtype: torch.dtype
    ) -> None:
        users, build, key = result.users, Builder.after(result.node), decision.output
        y = result if key is None else self.round_trip(build, result, key)
        if decision.precision is Precision.STATIC_WITH_FALLBACK:
            (weight,), qparams = self.program.weights[decision.name], self.tensors[decision.inputs[0]].qparams
            y = fallbacks.with_fallback(build, y, group, weight, qparams)
            y = self.round_trip(build, y, key) if key is not None and key in self.read_keys else y
        wanted = dtype if key is None else getattr(torch, self.tensors[key].dtype)
        visible = _cast(build, y, torch.float32, wanted)
        result.replace_uses(visible, users)
        if key is not None:
            self.dequantize_results[visible, key] = y


def _dequantized_in_each_call(build: Builder, weight: Weight) -> Value | None:
    """A matrix that the graph holds as integers, though the target has no quantized dtypes."""
    if isinstance(weight, SearchedWeight):
        group_size = weight.format.group_size or weight.shape[1]
    elif isinstance(weight, QuantizedWeight) and (len(weight.shape), weight.axis) == (2, 0):
        group_size = weight.shape[1]
    else:
        return None
    return build.inline(_dequantize_groups, weight.levels, weight.scale, weight.zero_point, group_size)


def _dequantize_groups(
    levels: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor, group_size: int
) -> torch.Tensor:
    rows, width = levels.size()
    groups = torch.constant_pad_nd(levels, [0, -width % group_size]).float().reshape(rows, -1, group_size)
    centered = groups - zero_point.float().reshape(rows, -1, 1)
    return (centered * scale.float().reshape(rows, -1, 1)).flatten(1).narrow(1, 0, width)


def _cast(build: Builder, value: Value, current: torch.dtype, wanted: torch.dtype) -> Value:
    return value if current == wanted else build.op("aten::to.dtype", value, wanted)


def _round_channels(
    x: torch.Tensor, scales: torch.Tensor, zero_points: torch.Tensor, axis: int
) -> torch.Tensor:
    # Torch takes no negative axis here, and only some axes of a channels-last tensor.
    levels = torch.quantize_per_channel(x.contiguous(), scales, zero_points, axis % x.dim(), torch.quint8)
    return torch.empty_like(x).copy_(levels.dequantize())


def _round_dynamically(x: torch.Tensor, reduce_range: bool) -> torch.Tensor:
    scale, zero_point = 1.0, 0
    if x.numel() > 0:
        scale, zero_point = torch._choose_qparams_per_tensor(x, reduce_range)
    return torch.quantize_per_tensor(x, scale, zero_point, torch.quint8).dequantize()
