"""How far along a program must be for a pass to make sense.

A program's stage is not recorded but read off its plan, weights and graph. So a plan that
quantizes nothing is at every stage at once, and one without weights needs no quantize_weights.
"""

from enum import Enum

from ..ir import Node, Role
from ..ops import table
from ..quant.plan import Decision
from ..quant.precision import Scheme
from .program import Program


class Stage(Enum):
    """Each value completes the phrase "a program that"."""

    UNPLANNED = "has no plan yet"
    PLANNED = "is planned, and not yet lowered"
    WEIGHTS_QUANTIZED = "has its weights quantized, and is otherwise still in float"
    REFERENCE = "is a reference graph"
    LOWERED = "is lowered"


def missing_passes(program: Program, needed: Stage) -> str | None:
    """What to do first, if the program is sure to fail a pass that needs this stage."""
    if needed is Stage.UNPLANNED:
        return "Run it before plan." if program.plan.decisions else None
    nodes = program.named_nodes()
    planned = [(nodes[d.name], d) for d in program.plan.quantized() if d.name in nodes]
    if needed is Stage.LOWERED:
        return "Run lower first." if planned and len(planned) == len(program.plan.quantized()) else None
    # A target with no kernels leaves any graph as it is.
    if needed is Stage.PLANNED or (
        needed is Stage.REFERENCE and program.target and not program.target.lowers
    ):
        return None
    missing = []
    if any(d.name not in program.weights and table.describe(node).weights for node, d in planned):
        missing.append("quantize_weights")
    if needed is Stage.REFERENCE and any(_quantizes_operands(node, decision) for node, decision in planned):
        if not _has_quantize_ops(program):
            missing.append("insert_quantization")
    return f"Run {' and '.join(missing)} first." if missing else None


def passed_stage(program: Program, needed: Stage) -> str | None:
    """Which pass has taken the program past this stage, if one has.

    That explains a failure, but is no reason to refuse: a pass may find nothing left to do.
    """
    nodes = program.named_nodes()
    if needed is not Stage.LOWERED and any(d.name not in nodes for d in program.plan.quantized()):
        return "Its planned ops are gone, as they are after lower."
    if needed is Stage.WEIGHTS_QUANTIZED and _has_quantize_ops(program):
        return "It has been through insert_quantization already."
    return None


def _quantizes_operands(node: Node, decision: Decision) -> bool:
    op_def = table.lookup(node)
    return bool(decision.inputs or (decision.scheme is Scheme.DYNAMIC and op_def and op_def.operands))


def _has_quantize_ops(program: Program) -> bool:
    return any(node.role in (Role.QUANTIZE, Role.DYNAMIC_QUANTIZE) for node in program.walk())
