"""Finds the concatenations and sums whose range is too coarse for one of their operands."""

import math

from ..analysis.flow import Edge, Flow
from ..ir import Constant, Node, Value
from ..ops import table
from ..ops.traits import Trait
from ..program import Program
from ..quant.statistics import TensorStats, operand_key, result_key
from ..reasons import Reason
from .channels import worst_output_sqnr
from .findings import Findings, is_layer, only_moves

# In decibels. A residual branch is often small beside its stream, so sums have a lower threshold.
_MIN_CAT_SQNR = 25.0
_MIN_SUM_SQNR = 12.0
# A tensor's peak over its root mean square, where only its range is known.
_TYPICAL_PEAK = 4.0


def operands(node: Node) -> list[Value]:
    """The tensors that an op brings into one range, if it is a concatenation or a sum."""
    op_def = table.lookup(node)
    if op_def is None or not (op_def.has(Trait.CONCATENATES) or op_def.name == "add"):
        return []
    return [value for value in op_def.activations(node) if value.is_tensor]


def mismatched_operands(program: Program, flow: Flow) -> Findings:
    """The concatenations and sums that would lose an operand, and the later layers that would lose it."""
    findings = Findings()
    joined, summed = list[Value](), list[Value]()
    for node in program.walk():
        tensor_stats = _operand_stats(node, program)
        known = [stats for stats in tensor_stats if stats is not None]
        if known and loses_an_operand(node, _result_scale(node, known, program), program):
            (joined if table.has(node, Trait.CONCATENATES) else summed).append(node.output)
        elif (
            table.has(node, Trait.CONCATENATES)
            and len(known) < len(tensor_stats)
            and node.name in program.statistics.shapes
        ):
            findings.float_results[node] = Reason("calibration did not measure all of its operands")
    mixed = flow.after(joined, _keeps_proportions)
    # Other ops may rescale or mix the parts, so after those the statistics per channel decide.
    maybe_mixed = flow.after(joined + summed, lambda edge: not is_layer(edge.node))
    findings.keep_in_float([*mixed, *summed], "one range would be too coarse for a part of its result")
    for node in program.walk():
        if is_layer(node) and node.inputs[0] in maybe_mixed:
            if node.inputs[0] in mixed or worst_output_sqnr(node, program) < _MIN_SUM_SQNR:
                findings.exact[node] = Reason("one range would be too coarse for a part of its input")
    return findings


def loses_an_operand(node: Node, scale: float, program: Program) -> bool:
    """Whether this scale is too coarse for an operand, which a range of its own would serve better."""
    min_sqnr = _MIN_CAT_SQNR if table.has(node, Trait.CONCATENATES) else _MIN_SUM_SQNR
    for stats in _operand_stats(node, program):
        if stats is not None and stats.power > 0 and scale > 2 * stats.scale:
            if 10 * math.log10(stats.power * 12 / scale**2) < min_sqnr:
                return True
    return False


def _operand_stats(node: Node, program: Program) -> list[TensorStats | None]:
    return [_stats(value, operand_key(node.name, i), program) for i, value in enumerate(operands(node))]


def _stats(value: Value, key: str, program: Program) -> TensorStats | None:
    if isinstance(value, Constant):
        return TensorStats.of(value.data)
    if key in program.statistics.tensor_stats:
        return program.statistics.tensor_stats[key]
    if seen := program.ranges.usable(key):
        low, high = seen.qparams.limits
        return TensorStats(low, high, (max(-low, high) / _TYPICAL_PEAK) ** 2)
    return None


def _result_scale(node: Node, parts: list[TensorStats], program: Program) -> float:
    if seen := program.ranges.usable(result_key(node.name)):
        return seen.qparams.scale
    return TensorStats(min(part.low for part in parts), max(part.high for part in parts), 0.0).scale


def _keeps_proportions(edge: Edge) -> bool:
    return only_moves(edge) or table.has(edge.node, Trait.KEEPS_PROPORTIONS)
