"""Measures each op's own error, by running it beside an untouched copy on the same inputs.

    %y = aten::linear(%x, ...)        %y = aten::linear(%x, ...)     a copy, which feeds the model
                                      %s = aten::linear(%x, ...)     the planned op
                                      meter(0, %y, %s)

Later passes change only the planned op. On a float program, quantizing then shows what each op
loses by rounding; on a reference graph, lowering shows how far each kernel strays.
"""

import math

import torch
from torch import Tensor, nn

from ..bridge.assembler import Slot
from ..calibration.recorders import call_module, script
from ..ir import Builder, Node, Value
from ..ops.entry import results
from ..program import Program
from ..quant.plan import Decision, Plan
from .noise import Error

_METER = "_jitquant_meter"


class _Meter(nn.Module):
    """``running`` is the index of the op that has begun and not ended, or -1."""

    rows: Tensor

    def __init__(self, ops: int) -> None:
        super().__init__()
        self.register_buffer("rows", torch.zeros(ops, 3, dtype=torch.float64))
        self.running = -1

    @torch.jit.export
    def begin(self, index: int) -> None:
        self.running = index

    def forward(self, index: int, expected: Tensor, actual: Tensor) -> None:
        self.running = -1
        row = self.rows[index]
        if expected.size() != actual.size():
            row[1:].fill_(math.inf)
        elif expected.numel() > 0:
            error = (expected - actual).abs().nan_to_num(math.inf, math.inf)
            row[0].add_(expected.double().square().sum())
            row[1].add_(error.double().square().sum())
            row[2].clamp_(min=error.max())


def shadow(program: Program) -> bool:
    """Run each quantized op on the side, and meter its result against an untouched copy's."""
    nodes, decisions = program.named_nodes(), program.plan.quantized()
    program.state[_METER] = Slot.of_module(script(_Meter(len(decisions))))
    program.preserved.add(_METER)
    for index, decision in enumerate(decisions):
        group = _group(decision, nodes)
        build = Builder(group[0])
        build.call_method(build.state(_METER, program.state[_METER].type), "begin", [index])
        twins: dict[Value, Value] = {}
        for node in group:
            twin = node.copy([twins.get(value, value) for value in node.inputs])
            twin.name = ""
            twin.move_before(node)
            twins.update(zip(node.outputs, twin.outputs, strict=True))
        for value, twin_value in twins.items():
            value.replace_uses(twin_value, [user for user in value.users if user not in group])
        measured = group[-1].outputs[0]
        call_module(program, Builder.after(group[-1]), _METER, index, twins[measured], measured)
    return bool(decisions)


def _group(decision: Decision, nodes: dict[str, Node]) -> list[Node]:
    """The group's ops in program order, with the rounding of its results if that is there."""
    group = [nodes[name] for name in (decision.name, *decision.fused)]
    outputs = results(group[-1])
    if outputs[0].node is not group[-1]:
        group.append(outputs[0].node)
    for output in reversed(outputs) if decision.output else ():
        for quantize in output.users:
            if quantize.kind == "aten::quantize_per_tensor" and not quantize.name:
                group += [quantize, *quantize.output.users]
    return group


def read_meter(module: torch.jit.ScriptModule, plan: Plan) -> dict[str, Error]:
    """The error of each op that ran."""
    rows = zip(plan.quantized(), getattr(module, _METER).rows.tolist(), strict=True)
    return {decision.name: Error(*row) for decision, row in rows if any(row)}


def interrupted_op(module: torch.jit.ScriptModule, plan: Plan) -> str | None:
    """The op in which the last call raised, if it was a quantized one."""
    index = getattr(module, _METER).running
    return plan.quantized()[index].name if index >= 0 else None
