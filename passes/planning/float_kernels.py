"""Decides which of the ops that stay in float run on a kernel of the target's."""

import functools

import torch

from ..analysis import effects
from ..analysis.tensors import TensorFacts
from ..backend.target import Candidate, Kernel, Target
from ..ir import Node, Value
from ..ops import composite_table, table
from ..ops.definition import results
from ..ops.traits import Trait
from ..quant.plan import Decision, Plan
from ..quant.precision import Scheme
from ..quant.request import IN_FLOAT
from ..reasons import NO_REASON, Reason
from .matcher import Matcher


def plan_float_kernels(matcher: Matcher, target: Target, plan: Plan) -> None:
    """Add to ``plan`` the float kernels, the float epilogues of static ones, and composite ops' members."""
    planner = _FloatPlanner(matcher, plan)
    for name, decision in list(plan.decisions.items()):
        node = planner.nodes[name]
        if node.members.names:
            decision.members, decision.macs = list(node.members.names), node.members.macs
            decision.reason = Reason.plain(f"the {target.name} target has no kernel for it")
        if node.near_miss:
            decision.reason = node.near_miss.within("", f"; {decision.reason}" if decision.reason else "")
        if name not in plan.decisions:
            continue
        if decision.scheme is Scheme.STATIC and decision.output is None:
            planner.extend(decision, target.kernels[table.describe(node).name, Scheme.STATIC])
        elif decision.scheme is Scheme.FLOAT and (kernel := float_kernel(target, node)):
            planner.try_kernel(decision, kernel)


def float_kernel(target: Target, node: Node) -> Kernel | None:
    """The target's kernel for a composite op, or for an op of the op table in float."""
    if not target.lowers:
        return None
    if composite := composite_table.lookup(node):
        return target.kernels.get((composite.name, Scheme.FLOAT))
    op_def = table.lookup(node)
    kernel = target.kernels.get((op_def.name, Scheme.FLOAT)) if op_def else None
    if op_def is None or kernel is None or op_def.refusal(node) or not effects.returns_fresh_tensors(node):
        return None
    return kernel


class _FloatPlanner:
    def __init__(self, matcher: Matcher, plan: Plan) -> None:
        self.matcher, self.program, self.plan = matcher, matcher.program, plan
        self.nodes = self.program.named_nodes()
        self.taken = {self.nodes[name] for decision in plan.quantized() for name in decision.ops}
        static = [d for d in plan.quantized() if d.scheme is Scheme.STATIC]
        self.static = {self.nodes[name] for decision in static for name in decision.ops}
        self.quantized = {x for d in plan.quantized() if d.output for x in results(self.nodes[d.last])}
        self.from_float_kernels: set[Value] = set()
        convolutions = (d for d in plan.quantized() if table.has(self.nodes[d.name], Trait.CHANGES_LAYOUT))
        self.channels_last = {self.nodes[name].outputs[0] for d in convolutions for name in d.ops}

    @functools.cached_property
    def facts(self) -> TensorFacts:
        return TensorFacts(self.matcher.aliases, self.program.walk())

    def try_kernel(self, decision: Decision, kernel: Kernel) -> None:
        node, request = self.nodes[decision.name], self.program.requests.get(decision.name, IN_FLOAT)
        if request.is_left_alone or node in self.matcher.differentiated:
            return
        shapes = self.program.statistics.shapes.get(node.name)
        rank = self.facts.rank(node.inputs[0], node)
        refusal = kernel.refusal(Candidate(node, request, rank=rank, shapes=shapes, last_shapes=shapes))
        if kernel.incidental or kernel.float_tails:
            if not refusal and self.reads_plain_float32([node]):
                epilogue = self.longest_epilogue(decision, kernel)
                if not kernel.incidental or self.is_beside_a_kernel([node, *epilogue], kernel):
                    decision.has_float_kernel = True
                    if not kernel.incidental:
                        self.from_float_kernels.add([node, *epilogue][-1].output)
                    if table.has(node, Trait.CHANGES_LAYOUT):
                        self.channels_last.add(node.output)
                    self.fuse(decision, epilogue)
            return
        decision.has_float_kernel = refusal is None
        if refusal or decision.members:
            decision.reason = Reason.plain(refusal) if refusal else NO_REASON

    def extend(self, decision: Decision, kernel: Kernel) -> None:
        """Give a static kernel whose result is in float the float ops that follow it."""
        if kernel.float_tails and all(self.plan.tensors[key].dtype == "float32" for key in decision.inputs):
            self.fuse(decision, self.longest_epilogue(decision, kernel))

    def longest_epilogue(self, decision: Decision, kernel: Kernel) -> list[Node]:
        """The most ops that can follow those that the decision has already."""
        head, *own = (self.nodes[name] for name in decision.ops)
        request = self.program.requests.get(head.name, IN_FLOAT)
        taken = self.taken.difference(own) if own else self.taken
        for ops in self.matcher.float_epilogues(head, kernel, request, taken):
            if ops[: len(own)] == own and self.reads_plain_float32(ops[len(own) :]):
                return ops[len(own) :]
        return []

    def fuse(self, decision: Decision, ops: list[Node]) -> None:
        self.taken.update(ops, [self.nodes[decision.name]])
        for node in ops:
            decision.fused.append(node.name)
            if self.nodes[decision.name].outputs[0] in self.channels_last:
                self.channels_last.add(node.output)
            del self.plan.decisions[node.name]

    def reads_plain_float32(self, ops: list[Node]) -> bool:
        """Whether all that the ops read is float32, and is never written to."""
        operands = [(x, node) for node in ops for x in table.describe(node).activations(node)]
        is_float32 = all(self.facts.dtype(x, node) == torch.float32 for x, node in operands)
        return is_float32 and not any(self.matcher.aliases.is_written(x) for x, _ in operands)

    def is_beside_a_kernel(self, ops: list[Node], kernel: Kernel) -> bool:
        """Whether the kernel can read another one's result, or quantize for the static ops that follow."""
        if not self.quantized.isdisjoint(ops[0].inputs):
            return True
        if kernel.float_output and not self.from_float_kernels.isdisjoint(ops[0].inputs):
            return True
        # Torch is slow to reduce over the pixels of an image in the kernels' layout.
        if (
            table.has(ops[0], Trait.RESAMPLES | Trait.SUMMARIZES | Trait.NORM)
            and ops[0].inputs[0] in self.channels_last
        ):
            return True
        users = ops[-1].output.users
        return kernel.float_output and bool(users) and self.static.issuperset(users)
