"""Decides which of the ops that stay in float get a kernel of the target's."""

from ..analysis import effects, gradients
from ..analysis.aliasing import Aliases
from ..analysis.tensors import TensorFacts
from ..backend.target import Candidate, Kernel, Target
from ..ir import Node
from ..ops import composite_table, table
from ..program import Program
from ..quant.plan import Plan
from ..quant.request import Origin, Request, Scheme


def plan_float_kernels(program: Program, target: Target, plan: Plan) -> None:
    """Add to ``plan`` the float kernels, the members of composite ops, and the near misses."""
    evidence, nodes = program.evidence, program.named_nodes()
    offered: dict[str, Kernel] = {}
    for name, decision in plan.decisions.items():
        if members := evidence.members.get(name):
            decision.members, decision.macs = list(members.names), members.macs
        if name in evidence.unfused:
            decision.reason = "; ".join(filter(None, (evidence.unfused[name], decision.reason)))
        if decision.scheme is Scheme.FLOAT and (kernel := float_kernel(target, nodes[name])):
            offered[name] = kernel
        elif decision.members:
            decision.reason = f"the {target.name} target has no kernel for it"
    if not offered:
        return
    facts, differentiated = TensorFacts(Aliases(program), program.walk()), gradients.differentiated(program)
    for name, kernel in offered.items():
        node, decision = nodes[name], plan.decisions[name]
        request = program.requests.get(name, Request(Scheme.FLOAT))
        if (request.origin is Origin.RULE and request.scheme is Scheme.FLOAT) or node in differentiated:
            continue
        rank, run = facts.rank(node.inputs[0], node), evidence.runs.get(name)
        candidate = Candidate(node, (), (), None, rank, run, request, run)
        trap = next((trap for trap in kernel.traps if trap.applies(candidate)), None)
        decision.has_float_kernel = trap is None
        if trap is not None:
            decision.reason = trap.reason
        elif decision.members:
            decision.reason = ""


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
