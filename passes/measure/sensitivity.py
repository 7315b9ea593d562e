"""Lets one module run with any single layer quantized, to see what each costs at the outputs.

Each layer gets a switch::

    %y = aten::linear(%x, ...)        %f = aten::linear(%x, ...)        a float copy
                                      %y = If(active == 3):
                                        then: aten::linear(%x, ...)     the planned op
                                        else: %f
"""

from collections.abc import Sequence

from ..bridge.assembler import Slot
from ..ir import Builder, types
from ..program import Program
from ..quant.plan import Decision
from .shadow import copy_beside

SWITCH = "_jitquant_active"


def isolate(program: Program, decisions: Sequence[Decision]) -> None:
    """Quantize only ``decisions[i]``, where i is the module's attribute ``SWITCH``."""
    nodes = program.named_nodes()
    program.plan.decisions = {decision.name: decision for decision in decisions}
    program.state[SWITCH] = Slot(-1, types.INT)
    for index, decision in enumerate(decisions):
        group = [nodes[name] for name in (decision.name, *decision.fused)]
        last, build = group[-1], Builder.after(group[-1])
        is_active = build.op("aten::eq.int", build.state(SWITCH, types.INT), index)
        switch = build.node("prim::If", [is_active], [value.type for value in last.outputs])
        active, idle = switch.add_block(), switch.add_block()
        twins = copy_beside(group)
        for node in group:
            node.move_before(active.end)
        for value, seen in (twins | dict(zip(last.outputs, switch.outputs, strict=True))).items():
            value.replace_uses(seen, [user for user in value.users if user not in group])
        active.end.set_inputs(last.outputs)
        idle.end.set_inputs([twins[value] for value in last.outputs])
