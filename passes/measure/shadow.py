"""Measures each op's own error, by running it beside an untouched copy on the same inputs.

    %y = aten::linear(%x, ...)        %y = aten::linear(%x, ...)     a copy, which feeds the model
                                      %s = aten::linear(%x, ...)     the planned op
                                      meter(0, %y, %s)

Later passes change only the planned op. On a float program, quantizing then shows what each op
loses; on a reference graph, lowering shows how far each kernel is from the reference.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from ..calibration.recorders import call_module, install
from ..ir import Builder, Constant, Node, Role, Value
from ..ops.definition import results
from ..program import Program
from ..quant.plan import Decision, Plan
from .noise import Noise

_METER = "_jitquant_meter"


class _Meter(nn.Module):
    """Has a row for each result of each op. ``running`` is the op that has begun and not ended, or -1."""

    rows: Tensor

    def __init__(self, ops: int, results: int) -> None:
        super().__init__()
        self.register_buffer("rows", torch.zeros(ops, results, 3, dtype=torch.float64))
        self.running = -1

    @torch.jit.export
    def begin(self, index: int) -> None:
        self.running = index

    def forward(self, index: int, result: int, expected: Tensor, actual: Tensor) -> None:
        self.running = -1
        row = self.rows[index][result]
        if expected.size() != actual.size():
            row[1:].fill_(math.inf)
        elif expected.numel() > 0:
            error = (expected - actual).abs().nan_to_num(math.inf, math.inf)
            row[0].add_(expected.double().square().sum())
            row[1].add_(error.double().square().sum())
            row[2].clamp_(min=error.max())


def shadow(program: Program) -> bool:
    """Run each op that has a kernel on the side, and meter its results against an untouched copy's."""
    decisions, nodes = _metered(program.plan), program.named_nodes()
    composites = [nodes[d.name] for d in decisions if d.members and d.name in nodes]
    most_results = max((len(node.outputs) for node in composites), default=1)
    install(program, _METER, _Meter(len(decisions), most_results))
    for index, group, copies in run_beside(program, decisions):
        first = Builder(copies[group[0].outputs[0]].node)
        first.call_method(first.state(_METER, program.state[_METER].type), "begin", [index])
        build = Builder.after(group[-1])
        for position, value in enumerate(group[-1].outputs[: None if decisions[index].members else 1]):
            call_module(program, build, _METER, index, position, copies[value], value)
    return bool(decisions)


def run_beside(
    program: Program, decisions: Sequence[Decision]
) -> Iterator[tuple[int, list[Node], dict[Value, Value]]]:
    """Have an unnamed copy of each decision's ops feed the model in their place.

    Gives each decision's index, its ops, and a map from their values to the copy's.
    """
    nodes = program.named_nodes()
    # A model that was planned again to explain a result may lack one of its composite ops.
    groups = {index: _ops_of(d, nodes) for index, d in enumerate(decisions) if d.name in nodes}
    for index, group in groups.items():
        copies: dict[Value, Value] = {}
        for node in group:
            copy = node.copy([copies.get(value, value) for value in node.inputs])
            copy.name = ""
            copy.move_before(node)
            copies.update(zip(node.outputs, copy.outputs, strict=True))
        for value, copied in copies.items():
            value.replace_uses(copied, [user for user in value.users if user not in group])
        yield index, group, copies


def dequantize_weights(program: Program) -> bool:
    """Dequantize the weights of a reference graph once, and not in each call."""
    nodes = [n for n in program.walk() if n.kind == "aten::dequantize" and isinstance(n.inputs[0], Constant)]
    floats = functools.cache(lambda weight: Constant(weight.data.dequantize()))
    for node in nodes:
        node.replace_with(floats(node.inputs[0]))
    return bool(nodes)


def _metered(plan: Plan) -> list[Decision]:
    return [*plan.quantized(), *plan.with_float_kernels()]


def _ops_of(decision: Decision, nodes: dict[str, Node]) -> list[Node]:
    """The group's ops in program order, with the quantize and dequantize of its results, if any."""
    group = [nodes[name] for name in decision.ops]
    outputs = results(group[-1])
    if outputs[0].node is not group[-1]:
        group.append(outputs[0].node)
    for output in reversed(outputs) if decision.output else ():
        for quantize in output.users:
            if quantize.role is Role.QUANTIZE:
                group += [quantize, *quantize.output.users]
    return group


def read_meter(module: torch.jit.ScriptModule, plan: Plan, float_kernels: bool = False) -> dict[str, Noise]:
    """The error of each quantized op that ran, and of ``float_kernels`` too: that of its worst result."""
    errors = {}
    for decision, rows in zip(_metered(plan), getattr(module, _METER).rows.tolist(), strict=True):
        seen = [Noise(*row) for row in rows if any(row)]
        if seen and (float_kernels or not decision.has_float_kernel):
            errors[decision.name] = min(seen, key=lambda error: error.sqnr)
    return errors


def interrupted_op(module: torch.jit.ScriptModule, plan: Plan) -> str | None:
    """The op in which the last call raised, if it was a metered one."""
    index = getattr(module, _METER).running
    return _metered(plan)[index].name if index >= 0 else None
