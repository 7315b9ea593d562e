"""Puts a fake-quantizer wherever the quantized model will round.

The plan is made on a simplified copy, as it is for any model. Its sites are then marked in the
trainable program. A batch norm that will be folded scales the weight by g = gamma / sqrt(var + eps),
so that is the weight which is rounded; dividing by g again lets the norm itself run as before::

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
from .twins import Twins


def is_fake_quantizer(module: object) -> bool:
    buffers = ("scale", "zero_point", "fake_quant_enabled", "observer_enabled")
    return all(isinstance(getattr(module, name, None), Tensor) for name in buffers)


def has_fake_quantizers(model: torch.nn.Module) -> bool:
    """Whether the model has fake-quantizers, and is neither prepared for calibration nor quantized."""
    is_float = manifest.kind_of(model) in (None, manifest.ModelKind.FLOAT)
    return is_float and any(map(is_fake_quantizer, model.modules()))


def simulate(program: Program, deployed: Program, fixed: Callable[[Any], ScriptModule]) -> None:
    """Put fake-quantizers wherever ``deployed``, the simplified copy with requests, would round.

    ``fixed`` makes a quantizer of given qparams.
    """
    twins = Twins(program, deployed)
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
        if twins.of(node) is None or op_def.derive is chosen_by_kernel:
            deployed.requests[name] = IN_FLOAT
    deployed.plan = make_plan(deployed, REFERENCE, before_calibration=True)
    simulator = _Simulator(program, deployed, twins, fixed)
    for decision in deployed.plan.quantized():
        if decision.scheme is Scheme.STATIC:
            simulator.write(decision)
    let_statistics_freeze(program)
    if anchor := next((path for path, slot in program.state.items() if slot.role is SlotRole.PARAMETER), ""):
        placement.follow_device(program, lambda build: build.state(anchor, types.TENSOR))
    program.verify()


class _Simulator:
    def __init__(
        self, program: Program, deployed: Program, twins: Twins, fixed: Callable[[Any], ScriptModule]
    ) -> None:
        self.program, self.deployed, self.twins, self.fixed = program, deployed, twins, fixed
        self.nodes = deployed.named_nodes()
        self.quantizers: dict[str, str] = {}
        self.rounded: dict[tuple[Value, str], Value] = {}
        self.produced: set[str] = set()

    def write(self, decision: Decision) -> None:
        node, last = self.nodes[decision.name], self.nodes[decision.last]
        op_def, twin = table.lookup(node), self.twins.purify(node)
        assert op_def is not None and decision.output is not None
        self.round_operands(decision, op_def, twin)
        if op_def.weights:
            self.round_weight(node, twin)
        end = self.twins.absorbed(self.twins.purify(last))[-1]
        if op_def.has(Trait.KEEPS_QPARAMS):
            return
        result, build = end.outputs[0], Builder.after(end)
        users = result.users
        if op_def.derive is shared:
            rounded = self.round_like(build, result, self.quantizers[decision.output])
        else:
            if op_def.derive is None:
                prototype = self.prototype("activation", decision.last, decision.name)
            else:
                prototype = self.fixed(self.deployed.plan.tensors[decision.output].qparams)
            self.quantizers[decision.output] = self.add(join(twin.path, "output_fake_quant"), prototype)
            self.produced.add(decision.output)
            rounded = self.call(build, self.quantizers[decision.output], result)
        result.replace_uses(rounded, users)

    def round_operands(self, decision: Decision, op_def: Op, twin: Node) -> None:
        operands = self.twins.operands(twin, op_def)
        rounded = [
            value if site in self.produced else self.round_operand(value, site, decision.name, twin)
            for value, site in zip(operands, decision.inputs, strict=True)
        ]
        if rounded != operands:
            self.twins.set_operands(twin, op_def, rounded)

    def round_operand(self, value: Value, site: str, name: str, user: Node) -> Value:
        if site not in self.quantizers:
            self.quantizers[site] = self.add(
                join(user.path, "input_fake_quant"), self.prototype("activation", name)
            )
        known = self.rounded.get((value, site))
        if known is None or known.node.block not in user.block.scopes():
            known = self.rounded[value, site] = self.call(Builder(user), self.quantizers[site], value)
        return known

    def round_weight(self, node: Node, twin: Node) -> None:
        position, is_transposed = self.twins.weight(twin)
        build, weight = Builder(twin), twin.inputs[position]
        is_deconvolution = node.kind in kinds.TRANSPOSED_CONVOLUTIONS
        gain = self.gain(build, weight, twin, node.const("groups") if is_deconvolution else 0, is_transposed)

        def flip(value: Value) -> Value:
            # The quantizer sees output channels on axis 0.
            return (
                build.op("aten::transpose.int", value, 0, 1) if is_transposed or is_deconvolution else value
            )

        key = f"{weight.node.attrs.get('path', node.name)} of {twin.path}" + (
            f" in {node.name}" if gain else ""
        )
        if key not in self.quantizers:
            quantizer, example = (
                copy.deepcopy(self.prototype("weight", node.name)),
                node.const("weight").detach(),
            )
            # This gives its buffers their final shapes, so that a checkpoint loads into a fresh model.
            quantizer(example.transpose(0, 1) if is_deconvolution else example)
            self.quantizers[key] = self.add(join(twin.path, "weight_fake_quant"), quantizer)
        if gain is None:
            rounded = self.call(build, self.quantizers[key], flip(weight))
        else:
            scaled = flip(build.op("aten::mul.Tensor", weight, gain))
            rounded = build.op("aten::div.Tensor", self.call(build, self.quantizers[key], scaled), flip(gain))
        twin.set_input(position, flip(rounded))

    def gain(
        self, build: Builder, weight: Value, layer: Node, groups: int, is_transposed: bool
    ) -> Value | None:
        """What folding will multiply the weight by, if a batch norm is folded into the layer."""
        norm = next((node for node in self.twins.absorbed(layer) if node.kind == "aten::batch_norm"), None)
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
                "simulate rounding. Wrap it in FakeQuantize, or use jitquant.get_default_qat_qconfig()."
            )
        return quantizer

    def add(self, path: str, quantizer: ScriptModule) -> str:
        path = self.program.unused_path(path)
        self.program.state[path] = Slot.of_module(quantizer)
        return path

    def call(self, build: Builder, path: str, value: Value) -> Value:
        quantizer = build.state(path, self.program.state[path].type)
        return build.call_method(quantizer, "forward", [value], types.TENSOR)

    def round_like(self, build: Builder, value: Value, path: str) -> Value:
        """Round on another tensor's grid, without letting this one move it."""
        slot = self.program.state[path]
        quantizer, module = build.state(path, slot.type), slot.as_module()
        buffers = [
            build.attribute(quantizer, name, types.TENSOR)
            for name in ("fake_quant_enabled", "scale", "zero_point")
        ]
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
