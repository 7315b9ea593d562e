"""Finds the ops that a program differentiates itself, with ``torch.autograd.grad`` or ``backward``."""

from ..ir import Node, Value
from ..program import Program
from ..reasons import Reason
from .flow import Flow, bases, is_differentiable
from .sizes import listed

REASON = Reason("the program takes a gradient through it")


def differentiated(program: Program) -> set[Node]:
    """The ops that autograd must record for the program's own gradients to be right."""
    calls = [node for node in program.walk() if node.kind in ("aten::grad", "aten::backward")]
    if not calls:
        return set()
    flow, nodes = Flow(program), set[Node]()
    for call in calls:
        values = flow.before(call.inputs[:1], is_differentiable)
        variables = listed(call.arg("inputs")) if call.kind == "aten::grad" else None
        # Any other variable is in autograd's graph only through the ops that made it.
        if variables and all(map(_starts_the_graph, variables)):
            values &= flow.after(base for variable in variables for base in bases(variable))
        nodes |= {value.node for value in values}
    return nodes


def _starts_the_graph(variable: Value) -> bool:
    is_argument = variable.node.kind == "prim::Param" and variable.node.block.owner is None
    return is_argument or any(
        node.kind == "aten::requires_grad_" for node in (variable.node, *variable.users)
    )
