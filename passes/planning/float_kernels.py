"""Decides which of the ops that stay in float get a kernel of the target's."""

from ..analysis import effects, gradients
from ..analysis.aliasing import Aliases
from ..analysis.tensors import TensorFacts
from ..backend.target import Candidate, Kernel, Target
from ..ir import Node
from ..ops import composite_table, table
from ..program import Program
from ..quant.plan import Plan
from ..quant.request import IN_FLOAT, Scheme
from ..reasons import Reason


def plan_float_kernels(program: Program, target: Target, plan: Plan) -> None:
    """Add to ``plan`` the float kernels, the members of composite ops, and the near misses."""
    nodes = program.named_nodes()
    offered: dict[str, Kernel] = {}
    for name, decision in plan.decisions.items():
        if (members := nodes[name].members).names:
            decision.members, decision.macs = list(members.names), members.macs
        if near_miss := nodes[name].near_miss:
            decision.reason = near_miss.within("", f"; {decision.reason}" if decision.reason else "")
        if decision.scheme is Scheme.FLOAT and (kernel := float_kernel(target, nodes[name])):
            offered[name] = kernel
        elif decision.members:
            decision.reason = Reason.plain(f"the {target.name} target has no kernel for it")
    if not offered:
        return
    facts, differentiated = TensorFacts(Aliases(program), program.walk()), gradients.differentiated(program)
    for name, kernel in offered.items():
        node, decision = nodes[name], plan.decisions[name]
        request, run = program.requests.get(name, IN_FLOAT), program.statistics.runs.get(name)
        if request.is_left_alone or node in differentiated:
            continue
        refusal = kernel.refusal(
            Candidate(node, request, rank=facts.rank(node.inputs[0], node), run=run, last_run=run)
        )
        decision.has_float_kernel = refusal is None
        if refusal or decision.members:
            decision.reason = Reason.plain(refusal or "")


def float_kernel(target: Target, node: Node) -> Kernel | None:
    """The target's kernel for a composite op, or for an entry of the op table in float."""
    if not target.lowers:
        return None
    if composite := composite_table.lookup(node):
        return target.kernels.get((composite.name, Scheme.FLOAT))
    entry = table.lookup(node)
    kernel = target.kernels.get((entry.name, Scheme.FLOAT)) if entry else None
    if entry is None or kernel is None or entry.refusal(node) or not effects.returns_fresh_tensors(node):
        return None
    return kernel
