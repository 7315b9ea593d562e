"""Puts a fake-quantizer wherever the quantized model will quantize.

The plan is made on a simplified copy, as it is for any model. Its quantized tensors are then marked in the
trainable program. A batch norm that will be folded scales the weight by g = gamma / sqrt(var + eps),
so that is the weight to quantize; dividing by g again lets the norm itself run as before::

    %y = aten::conv2d(%x, %w, %b)         %y = aten::conv2d(input_fq(%x), weight_fq(%w * g) / g, %b)
    %z = aten::batch_norm(%y, ...)        %z = aten::batch_norm(%y, ...)
    %r = aten::relu(%z)                   %r = output_fq(aten::relu(%z))
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.jit import ScriptModule

from ..backend.reference_target import REFERENCE
from ..bridge.assembler import Slot, SlotRole
from ..bridge.source import join
from ..errors import ConfigError
from ..ir import Builder, Constant, Node, Value, types
from ..ir.graph import GET_STATE
from ..ops import kinds, table
from ..ops.definition import Op, shared
from ..ops.derivations import chosen_by_kernel
from ..ops.traits import Trait
from ..planning.planner import make_plan
from ..program import Program, manifest, placement
from ..quant.plan import Decision
from ..quant.precision import Scheme
from ..quant.request import IN_FLOAT
from .flags import let_statistics_freeze, round_if
from .op_mapping import OpMapping


def is_fake_quantizer(module: object) -> bool:
    buffers = ("scale", "zero_point", "fake_quant_enabled", "observer_enabled")
    return all(isinstance(getattr(module, name, None), Tensor) for name in buffers)


def has_fake_quantizers(model: torch.nn.Module) -> bool:
    """Whether the model has fake-quantizers, and is neither prepared for calibration nor quantized."""
    is_float = manifest.kind_of(model) in (None, manifest.ModelKind.FLOAT)
    return is_float and any(map(is_fake_quantizer, model.modules()))


def simulate(program: Program, deployed: Program, fixed: Callable[[Any], ScriptModule]) -> None:
    """Put fake-quantizers wherever ``deployed``, the simplified copy with requests, would quantize.

    ``fixed`` makes a quantizer of given qparams.
    """
    mapping = OpMapping(program, deployed)
    for name, node in deployed.named_nodes().items():
        request, op_def = deployed.requests.get(name), table.lookup(node)
        if request is None or op_def is None or request.scheme is Scheme.FLOAT:
            continue
        if request.scheme is not Scheme.STATIC or not request.from_qconfig:
            raise ConfigError(
                f"Training simulates static quantization only, so {name} needs None or a qconfig of "
                "fake-quantizers, such as jitquant.get_default_qat_qconfig()."
            )
        # The scalar kernels derive their qparams in ways that a fake-quantizer cannot follow.
        if mapping.of(node) is None or op_def.derive is chosen_by_kernel:
            deployed.requests[name] = IN_FLOAT
    deployed.plan = make_plan(deployed, REFERENCE, before_calibration=True)
    simulator = _Simulator(program, deployed, mapping, fixed)
    for decision in deployed.plan.quantized():
        if decision.scheme is Scheme.STATIC:
            simulator.write(decision)
    let_statistics_freeze(program)
    if anchor := next((path for path, slot in program.state.items() if slot.role is SlotRole.PARAMETER), ""):
        placement.follow_device(program, lambda build: build.state(anchor, types.TENSOR))
    program.verify()


class _Simulator:
    def __init__(
        self, program: Program, deployed: Program, mapping: OpMapping, fixed: Callable[[Any], ScriptModule]
    ) -> None:
        self.program, self.deployed, self.mapping, self.fixed = program, deployed, mapping, fixed
        self.nodes = deployed.named_nodes()
        self.quantizers: dict[str, str] = {}
        self.quantized: dict[tuple[Value, str], Value] = {}
        self.produced: set[str] = set()

    def write(self, decision: Decision) -> None:
        node, last = self.nodes[decision.name], self.nodes[decision.last]
        op_def, original = table.lookup(node), self.mapping.out_of_place(node)
        assert op_def is not None and decision.output is not None
        self.quantize_operands(decision, op_def, original)
        if op_def.weights:
            self.quantize_weight(node, original)
        end = self.mapping.absorbed(self.mapping.out_of_place(last))[-1]
        if op_def.has(Trait.KEEPS_QPARAMS):
            return
        result, build = end.outputs[0], Builder.after(end)
        users = result.users
        if op_def.derive is shared:
            quantized = self.quantize_like(build, result, self.quantizers[decision.output])
        else:
            if op_def.derive is None:
                prototype = self.prototype("activation", decision.last, decision.name)
            else:
                prototype = self.fixed(self.deployed.plan.tensors[decision.output].qparams)
            self.quantizers[decision.output] = self.add(join(original.path, "output_fake_quant"), prototype)
            self.produced.add(decision.output)
            quantized = self.call(build, self.quantizers[decision.output], result)
        result.replace_uses(quantized, users)

    def quantize_operands(self, decision: Decision, op_def: Op, original: Node) -> None:
        operands = self.mapping.operands(original, op_def)
        quantized = [
            value if key in self.produced else self.quantize_operand(value, key, decision.name, original)
            for value, key in zip(operands, decision.inputs, strict=True)
        ]
        if quantized != operands:
            self.mapping.set_operands(original, op_def, quantized)

    def quantize_operand(self, value: Value, key: str, name: str, user: Node) -> Value:
        if key not in self.quantizers:
            self.quantizers[key] = self.add(
                join(user.path, "input_fake_quant"), self.prototype("activation", name)
            )
        known = self.quantized.get((value, key))
        if known is None or known.node.block not in user.block.scopes():
            known = self.quantized[value, key] = self.call(Builder(user), self.quantizers[key], value)
        return known

    def quantize_weight(self, node: Node, original: Node) -> None:
        position, is_transposed = self.mapping.weight(original)
        build, weight = Builder(original), original.inputs[position]
        is_deconvolution = node.kind in kinds.TRANSPOSED_CONVOLUTIONS
        gain = self.gain(
            build, weight, original, node.const("groups") if is_deconvolution else 0, is_transposed
        )

        def flip(value: Value) -> Value:
            # The quantizer sees output channels on axis 0.
            is_flipped = is_transposed or is_deconvolution
            return build.op("aten::transpose.int", value, 0, 1) if is_flipped else value

        path = weight.node.attrs.get("path", node.name)
        key = f"{path} of {original.path}" + (f" in {node.name}" if gain else "")
        if key not in self.quantizers:
            quantizer = copy.deepcopy(self.prototype("weight", node.name))
            example = node.const("weight").detach()
            # This gives its buffers their final shapes, so that a checkpoint loads into a fresh model.
            quantizer(example.transpose(0, 1) if is_deconvolution else example)
            self.quantizers[key] = self.add(join(original.path, "weight_fake_quant"), quantizer)
        if gain is None:
            quantized = self.call(build, self.quantizers[key], flip(weight))
        else:
            scaled = flip(build.op("aten::mul.Tensor", weight, gain))
            quantized = build.op(
                "aten::div.Tensor", self.call(build, self.quantizers[key], scaled), flip(gain)
            )
        original.set_input(position, flip(quantized))

    def gain(
        self, build: Builder, weight: Value, layer: Node, groups: int, is_transposed: bool
    ) -> Value | None:
        """What folding will multiply the weight by, if a batch norm is folded into the layer."""
        norm = next((node for node in self.mapping.absorbed(layer) if node.kind == "aten::batch_norm"), None)
        if norm is None:
            return None
        gamma, variance, eps = (
            _read_again(build, norm.arg(name)) for name in ("weight", "running_var", "eps")
        )
        if gamma is None or variance is None or eps is None or not variance.is_tensor:
            return None
        gamma = gamma if gamma.is_tensor else build.op("aten::ones_like", variance)
        gain = build.inline(_gain, gamma, variance, eps)
        return build.inline(_spread, gain, weight, groups or int(is_transposed))

    def prototype(self, role: str, *names: str) -> ScriptModule:
        requests = filter(None, map(self.deployed.requests.get, names))
        quantizer: ScriptModule = next(getattr(request, role) for request in requests)
        if not is_fake_quantizer(quantizer):
            raise ConfigError(
                f"The qconfig for {names[0]} has a {quantizer.original_name} as its {role}, which does not "
                "simulate quantization. Wrap it in FakeQuantize, or use jitquant.get_default_qat_qconfig()."
            )
        return quantizer

    def add(self, path: str, quantizer: ScriptModule) -> str:
        path = self.program.unused_path(path)
        self.program.state[path] = Slot.of_module(quantizer)
        return path

    def call(self, build: Builder, path: str, value: Value) -> Value:
        quantizer = build.state(path, self.program.state[path].type)
        return build.call_method(quantizer, "forward", [value], types.TENSOR)

    def quantize_like(self, build: Builder, value: Value, path: str) -> Value:
        """Fake-quantize with another tensor's qparams, without observing this tensor."""
        slot = self.program.state[path]
        quantizer, module = build.state(path, slot.type), slot.as_module()
        names = ("fake_quant_enabled", "scale", "zero_point")
        buffers = [build.attribute(quantizer, name, types.TENSOR) for name in names]
        training = build.attribute(quantizer, "training", types.BOOL)
        return build.inline(_round_like, value, training, *buffers, module.quant_min, module.quant_max)


def _read_again(build: Builder, value: Value) -> Value | None:
    """An attribute or a constant, at an earlier point of the program."""
    if value.node.kind == GET_STATE:
        return build.state(value.node.attrs["path"], value.type)
    return value if isinstance(value, Constant) else None


def _gain(gamma: Tensor, variance: Tensor, eps: float) -> Tensor:
    gain = gamma.detach() * torch.rsqrt(variance + eps)
    # A channel whose gamma starts at zero must still pass a signal, or gamma would never move.
    return gain.masked_fill(gain.abs() < 1e-12, 1.0)


def _spread(gain: Tensor, weight: Tensor, transposed_groups: int) -> Tensor:
    """Gains per output channel, shaped to multiply the weight. A transposed one has them on axis 1."""
    if transposed_groups > 0:
        gain = gain.view(transposed_groups, -1).repeat_interleave(weight.size(0) // transposed_groups, 0)
    return gain.view(list(gain.size()) + [1] * (weight.dim() - gain.dim()))


def _round_like(
    x: Tensor, training: bool, enabled: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int
) -> Tensor:
    if training and not x.is_cpu:
        return round_if(x, enabled, scale, zero_point, low, high)
    return torch.fake_quantize_per_tensor_affine(x, scale, zero_point, low, high) if bool(enabled) else x
