"""Measures each quantized layer against the float model.

A lowered graph has no layers left to look at. So the float model is planned again, with the quantized model's
schemes and scales, and run as the reference graph.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.jit import ScriptModule

from .. import compiler
from ..config import Rule
from ..config.forms import OptionalRule
from ..config.requests import rule_name
from ..driver import running
from ..metrics.output_error import total_noise
from ..options import Options
from ..passes import Program, pipelines
from ..passes.measure.noise import Noise
from ..passes.measure.shadow import read_meter
from ..passes.measure.taps import OPERAND, RESULT, drain_taps
from ..passes.ops import table
from ..passes.program.runner import build
from ..passes.quant.formats import AFFINE_INT4, SEARCHED_INT4
from ..passes.quant.plan import Decision, Plan
from ..passes.quant.precision import Scheme
from ..passes.quant.qparams import QParams
from ..runtime.calls import Call
from .text import bounded

_RESCALING = ("equalize_channels", "smooth_activations", "smooth_rotated_inputs")

_BINS = 72
# A histogram reaches this fraction of the 8-bit range beyond either limit.
_MARGIN = 0.25


@dataclass(frozen=True)
class Range:
    """A tensor's float values beside the ``limits`` that 8 bits can hold.

    ``counts`` is a histogram over ``span``, whose end bins take all that lies beyond.
    """

    limits: tuple[float, float]
    seen: tuple[float, float]
    clipped: float
    span: tuple[float, float]
    counts: tuple[int, ...]


@dataclass(frozen=True)
class Layer:
    """``own_sqnr`` is measured on exact inputs, and ``accumulated_sqnr`` after all earlier layers."""

    name: str
    scheme: str
    kernel: str
    weight_bytes: int
    own_sqnr: float
    accumulated_sqnr: float
    input: Range | None
    output: Range | None

    @property
    def clipped(self) -> float | None:
        return max((side.clipped for side in (self.input, self.output) if side), default=None)


def replanned(model: ScriptModule, plan: Plan, calls: Sequence[Call]) -> Program | None:
    """The float program under ``plan``, or None if that is the plan of another model."""
    samples = defaultdict(list)
    for call in calls:
        samples[call.method].append(call.positional(model).args)
    was_calibrated = bool(plan.tensors) or any(decision.macs for decision in plan.decisions.values())
    was_rescaled = any(decision.rescaled for decision in plan.decisions.values())
    options = Options(
        target=plan.target,
        config=_rules_of(plan),
        cost_model=False,
        repair=False,
        skip_passes=() if was_rescaled else _RESCALING,
    )
    program = compiler.decide(model, samples if was_calibrated else None, options).program
    nodes = program.named_nodes()
    if not all({d.name, *d.fused} <= nodes.keys() and d.name in program.requests for d in plan.quantized()):
        return None
    # A rescaled layer's factors come from the data, so its ranges must come from the same data.
    rescaled = [d for each in (plan, program.plan) for d in each.quantized() if d.rescaled]
    keys = {key for decision in rescaled for key in (*decision.inputs, decision.output)}
    fresh = {key: tensor for key, tensor in program.plan.tensors.items() if key in keys}
    program.plan = replace(plan, tensors=plan.tensors | fresh)
    return program


def _rules_of(plan: Plan) -> list[Rule]:
    """Rules that give each layer its scheme again. They may name layers that the model lacks."""
    rules: list[Rule] = []
    for name, own in plan.decisions.items():
        # A layer that was merged into another shares its scheme.
        decision = plan.decisions.get(own.merged_into or name, own)
        if decision.weight_bytes:
            use = rule_name(decision.precision)
            is_4_bit = decision.scheme is Scheme.WEIGHT_ONLY and decision.weight_format == AFFINE_INT4
            bits = 4 if is_4_bit or decision.weight_format == SEARCHED_INT4 else 8
            rules.append(OptionalRule(use, name=name, bits=bits))
    return rules


def measure_layers(program: Program, lowered: Plan, calls: Sequence[Call]) -> tuple[list[Layer], list[Any]]:
    """The layers that ran, and the reference graph's outputs. The ``lowered`` plan names their kernels."""
    plan = program.plan
    exact, simulated = build(program, pipelines.EXACT_TENSORS), build(program, pipelines.QUANTIZED_TENSORS)
    shadowed = build(program, pipelines.OWN_ERRORS)
    meters = {decision.name: _LayerMeter(decision, plan) for decision in lowered.quantized()}
    outputs = []
    for call in calls:
        call.on(exact)
        call.on(shadowed)
        outputs += running.outputs(simulated, [call])
        expected, actual = drain_taps(exact, plan), drain_taps(simulated, plan)
        for (name, role), tensors in expected.items():
            meters[name].add(role, tensors, actual[name, role])
    own = read_meter(shadowed, plan)
    # An op that only moves values would be blamed for the quantization error of its operand.
    nodes = program.named_nodes()
    moves = {name for name in own if (op_def := table.lookup(nodes[name])) and op_def.name == "shape"}
    return [meters[name].layer(error) for name, error in own.items() if name not in moves], outputs


class _LayerMeter:
    def __init__(self, decision: Decision, plan: Plan) -> None:
        self.decision = decision
        self.accumulated = Noise()
        tensors = {OPERAND: next(iter(decision.inputs), None), RESULT: decision.output}
        self.ranges = {role: _RangeMeter(plan.tensors[key].qparams) for role, key in tensors.items() if key}

    def add(self, role: str, expected: list[torch.Tensor], actual: list[torch.Tensor]) -> None:
        for tensor in expected if role in self.ranges else ():
            self.ranges[role].add(tensor)
        if role == RESULT:
            self.accumulated += total_noise(expected, actual)

    def layer(self, own: Noise) -> Layer:
        decision, accumulated = self.decision, self.accumulated
        operand, result = (self.ranges[r].range() if r in self.ranges else None for r in (OPERAND, RESULT))
        return Layer(
            decision.name, str(decision.scheme), decision.kernel, decision.weight_bytes,
            bounded(own.sqnr), bounded(accumulated.sqnr), operand, result,
        )  # fmt: skip


class _RangeMeter:
    def __init__(self, qparams: QParams) -> None:
        self.qparams = qparams
        low, high = qparams.limits
        self.span = low - _MARGIN * (high - low), high + _MARGIN * (high - low)
        self.counts = torch.zeros(_BINS, dtype=torch.int64)
        self.least, self.greatest, self.clipped = math.inf, -math.inf, 0

    def add(self, tensor: torch.Tensor) -> None:
        values = tensor.double().nan_to_num(0.0)
        if values.numel():
            (low, high), half_scale = self.qparams.limits, self.qparams.scale / 2
            self.least = min(self.least, float(values.min()))
            self.greatest = max(self.greatest, float(values.max()))
            self.clipped += int(((values < low - half_scale) | (values > high + half_scale)).sum())
            self.counts += values.clamp_(*self.span).histc(_BINS, *self.span).long()

    def range(self) -> Range | None:
        if not (total := int(self.counts.sum())):
            return None
        seen, counts = (self.least, self.greatest), tuple(self.counts.tolist())
        return Range(self.qparams.limits, seen, self.clipped / total, self.span, counts)
