"""Finds the joins and sums whose range is too coarse for one of their operands."""

import math

from ..analysis.flow import Edge, Flow
from ..ir import Constant, Node, Value
from ..ops import table
from ..ops.traits import Trait
from ..program import Program
from ..quant.statistics import Extent, operand_key, result_key
from ..reasons import Reason
from .channels import worst_output_sqnr
from .findings import Findings, is_layer, only_moves

# In decibels. A residual branch may well be faint beside its stream, so a sum need only not lose it.
_LEAST_JOINED_SQNR = 25.0
_LEAST_SUMMED_SQNR = 12.0


def operands(node: Node) -> list[Value]:
    """The tensors that an op brings into one range, if it is a join or a sum."""
    entry = table.lookup(node)
    if entry is None or not (entry.has(Trait.JOINS) or entry.name == "add"):
        return []
    return [value for value in entry.activations(node) if value.is_tensor]


def unequal_parts(program: Program, flow: Flow) -> Findings:
    """The joins and sums that would lose an operand, and the layers that would lose it after them."""
    findings = Findings()
    joined, summed = list[Value](), list[Value]()
    for node in program.walk():
        extents = _extents(node, program)
        known = [extent for extent in extents if extent is not None]
        if known and loses_a_part(node, _step(node, known, program), program):
            (joined if table.has(node, Trait.JOINS) else summed).append(node.output)
        elif (
            table.has(node, Trait.JOINS)
            and len(known) < len(extents)
            and node.name in program.statistics.runs
        ):
            findings.unrounded[node] = Reason("calibration did not measure all of its operands")
    mixed = flow.after(joined, _keeps_proportions)
    # Other ops may even the parts out or lay them over each other, so there the channels decide.
    maybe_mixed = flow.after(joined + summed, lambda edge: not is_layer(edge.node))
    findings.keep_unrounded([*mixed, *summed], "one range would be too coarse for a part of its result")
    for node in program.walk():
        if is_layer(node) and node.inputs[0] in maybe_mixed:
            if node.inputs[0] in mixed or worst_output_sqnr(node, program) < _LEAST_SUMMED_SQNR:
                findings.exact[node] = Reason("one range would be too coarse for a part of its input")
    return findings


def loses_a_part(node: Node, step: float, program: Program) -> bool:
    """Whether this step is too coarse for an operand, which a range of its own would serve better."""
    least_sqnr = _LEAST_JOINED_SQNR if table.has(node, Trait.JOINS) else _LEAST_SUMMED_SQNR
    for extent in _extents(node, program):
        if extent is not None and extent.power > 0 and step > 2 * extent.step:
            if 10 * math.log10(extent.power * 12 / step**2) < least_sqnr:
                return True
    return False


def _extents(node: Node, program: Program) -> list[Extent | None]:
    return [_extent(value, operand_key(node.name, i), program) for i, value in enumerate(operands(node))]


def _extent(value: Value, key: str, program: Program) -> Extent | None:
    return Extent.of(value.data) if isinstance(value, Constant) else program.statistics.extents.get(key)


def _step(node: Node, parts: list[Extent], program: Program) -> float:
    if seen := program.ranges.usable(result_key(node.name)):
        return seen.qparams.scale
    return Extent(min(part.low for part in parts), max(part.high for part in parts), 0.0).step


def _keeps_proportions(edge: Edge) -> bool:
    return only_moves(edge) or table.has(edge.node, Trait.KEEPS_PROPORTIONS)
