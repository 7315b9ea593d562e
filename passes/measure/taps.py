"""Lets Python see the tensors around each quantized op.

    %y = aten::linear(%x, ...)        taps(0, %x)
                                      %y = aten::linear(%x, ...)
                                      taps(1, %y)

If quantization is inserted afterwards, the tap on a result sees it quantized.
"""

from collections import defaultdict

import torch
from torch import Tensor, nn

from ..calibration.recorders import call_module, install
from ..ir import Builder
from ..ops import table
from ..ops.definition import results
from ..program import Program
from ..quant.plan import Plan

_TAPS = "_jitquant_taps"

OPERAND, RESULT = "operand", "result"


class _Taps(nn.Module):
    seen: list[tuple[int, Tensor]]

    def __init__(self) -> None:
        super().__init__()
        self.seen = []

    def forward(self, index: int, x: Tensor) -> None:
        if x.is_floating_point() and not x.is_nested:
            self.seen.append((index, x.detach().clone()))


def insert_taps(program: Program) -> bool:
    """Record the result of each quantized op, and the operand of each static one that has weights."""
    nodes, decisions = program.named_nodes(), program.plan.quantized()
    install(program, _TAPS, _Taps())
    for index, decision in enumerate(decisions):
        head, result = nodes[decision.name], results(nodes[decision.last])[0]
        if decision.inputs and (op_def := table.lookup(head)) and op_def.weights:
            call_module(program, Builder(head), _TAPS, 2 * index, op_def.activations(head)[0])
        call_module(program, Builder.after(result.node), _TAPS, 2 * index + 1, result)
    return bool(decisions)


def drain_taps(module: torch.jit.ScriptModule, plan: Plan) -> dict[tuple[str, str], list[Tensor]]:
    """What was recorded since the last call, by op name and role."""
    taps, decisions = getattr(module, _TAPS), plan.quantized()
    found = defaultdict(list)
    for index, tensor in taps.seen:
        found[decisions[index // 2].name, RESULT if index % 2 else OPERAND].append(tensor)
    taps.seen = []
    return found
