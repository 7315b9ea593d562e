"""Puts into the plan the blocks of several planned ops that the target runs as one kernel."""

from ..backend.fusions import FusedBlock, PlannedOp
from ..ir.patterns import Found
from ..ops.definition import results
from ..quant.plan import Group, Plan
from ..quant.statistics import operand_key
from .matcher import Matcher


def plan_blocks(matcher: Matcher, blocks: list[FusedBlock], plan: Plan) -> None:
    nodes = matcher.program.named_nodes()
    # A merged layer is a view of another's result, which that layer's epilogue may include.
    unmerged = [decision for decision in plan.decisions.values() if not decision.merged_into]
    owners = {nodes[name]: decision for decision in unmerged for name in decision.ops}
    quantized = {value for d in plan.quantized() if d.output for value in results(nodes[d.last])}

    def group_of(block: FusedBlock, found: Found) -> Group | None:
        """The decisions that own the matched ops, if the block takes them as they are planned."""
        if not all(node in owners for node in found.nodes):
            return None
        decisions = list({owners[node].name: owners[node] for node in matcher.in_order(found.nodes)}.values())
        ops = [nodes[name] for decision in decisions for name in decision.ops]
        given = [*results(ops[-1]), *(found[name] for name in block.further_results if name in found)]
        if any(matcher.refusals(ops, given, may_read_shapes=True)):
            return None
        if any(matcher.aliases.is_written(value) for node in ops for value in node.inputs):
            return None
        if not block.accepts([PlannedOp(nodes[d.name], d) for d in decisions], found, quantized):
            return None
        places = {x: operand_key(node.name, index) for node in ops for index, x in enumerate(node.inputs)}
        named = {name: places[x] for name, x in found.values.items() if isinstance(name, str) and x in places}
        return Group(block.name, [decision.name for decision in decisions], named)

    # Backwards, so that a pattern is tried before those that are parts of it.
    for root in reversed(list(nodes.values())) if blocks else ():
        groups = (
            group_of(block, found) for block in blocks if root in owners for found in block.pattern.find(root)
        )
        if group := next(filter(None, groups), None):
            plan.groups.insert(0, group)
            for name in group.members:
                for op in plan.decisions[name].ops:
                    del owners[nodes[op]]
