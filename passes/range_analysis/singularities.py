"""Finds what feeds a log, a root or a division. Near zero these magnify quantization error without bound."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from ..analysis.flow import Edge, Flow
from ..ir import Constant, Node, Value, constant
from ..ops import kinds, table
from ..ops.traits import Trait
from ..program import Program
from ..quant.statistics import operand_key
from ..reasons import Reason
from .findings import Findings, is_layer, only_moves

# Values that are at most this many times the least of them stay several quantization steps away from zero.
_SAFE_SPREAD = 32.0
_TINY_FLOOR = 0.01
# Each element of their results is one of their operands', or a sum of products of those.
_SELECTS_OR_CONTRACTS = kinds.aten("amax amin max min minimum where einsum")


@dataclass(frozen=True)
class Singularity:
    """Input ``index`` of ``node`` must keep away from ``location``. A square root is not ``steep``."""

    node: Node
    index: int = 0
    steep: bool = True
    location: float = 0.0

    @property
    def operand(self) -> Value:
        return self.node.inputs[self.index]

    @property
    def key(self) -> str:
        return operand_key(self.node.name, self.index)


def find_singularities(program: Program) -> Iterator[Singularity]:
    for node in program.walk():
        found = _singularity_of(node)
        if found is not None and found.operand.is_tensor and not isinstance(found.operand, Constant):
            yield found


def _singularity_of(node: Node) -> Singularity | None:
    kind = kinds.functional(node.kind)
    if _is_log(node) or kind in kinds.aten("rsqrt reciprocal"):
        return Singularity(node, location=-1.0 if kind == "aten::log1p" else 0.0)
    if kind in kinds.aten("div divide true_divide xlogy"):
        return Singularity(node, 1)
    if kind in kinds.aten("addcdiv"):
        return Singularity(node, 2)
    if kind == "aten::sqrt":
        return Singularity(node, steep=False)
    if kind in kinds.aten("pow float_power"):
        exponent = constant(node.inputs[1])
        if isinstance(exponent, Tensor):
            exponent = float(exponent.detach().real.min())
        if not isinstance(exponent, int | float):
            return Singularity(node, steep=False)
        if exponent < 1:
            return Singularity(node, steep=exponent < 0.5)
    return None


def _is_log(node: Node) -> bool:
    return table.describe_functional(node).has(Trait.LOGARITHM)


def floors(program: Program, flow: Flow) -> Findings:
    """The ops that keep a value off a singularity, as ``clamp(min=1e-5)`` does, and those after them."""

    def passes(edge: Edge) -> bool:
        return _keeps_small(edge) or table.has(edge.node, Trait.SUMS)

    operands = [singularity.operand for singularity in find_singularities(program)]
    near = flow.before(operands, lambda edge: passes(edge) and not _is_floor(edge.node))
    floored = flow.after((value for value in near if _is_floor(value.node)), passes) & near
    findings = Findings()
    findings.keep_in_float(floored, "rounding could take its result to zero before a log, root or division")
    results = [value for method in program.methods.values() for value in method.body.results]
    returned = filter(_has_a_tiny_floor, flow.before(results, only_moves))
    findings.keep_in_float(returned, "rounding would take its floor to zero, and the caller may count on it")
    return findings


def _has_a_tiny_floor(value: Value) -> bool:
    low = constant(value.node.inputs[1]) if table.has(value.node, Trait.CLAMPS) else None
    return isinstance(low, float) and 0 < low < _TINY_FLOOR


def _is_floor(node: Node) -> bool:
    if table.has(node, Trait.CLAMPS):
        return any(constant(limit) not in (None, 0) for limit in node.inputs[1:] if not limit.is_tensor)
    is_offset = node.kind == "aten::add" and node.overload == "Scalar"
    return is_offset or table.has(node, Trait.SATURATES) or node.kind == "aten::elu"


def _keeps_small(edge: Edge) -> bool:
    return only_moves(edge) or table.describe_functional(edge.node).has(Trait.KEEPS_SMALL)


def layers_before(singularity: Singularity, flow: Flow) -> list[Node]:
    """The layers whose noise a steep singularity magnifies.

    A log is followed back through sums, indexing and filter banks, as that is how a spectrum is made.
    A division by a sum is a norm, which is no smaller than what it divides.
    """

    def passes(edge: Edge) -> bool:
        return _keeps_small(edge) or (_is_log(singularity.node) and _makes_a_spectrum(edge.node))

    values = flow.before([singularity.operand], passes) if singularity.steep else set()
    return [value.node for value in values if is_layer(value.node)]


def _makes_a_spectrum(node: Node) -> bool:
    if table.has(node, Trait.SUMS) or node.kind in _SELECTS_OR_CONTRACTS:
        return True
    return table.describe_functional(node).has(Trait.GATHERS) or _is_filter_bank(node)


def _is_filter_bank(node: Node) -> bool:
    weight = node.const("weight") if is_layer(node) else None
    return isinstance(weight, Tensor) and weight.is_floating_point() and bool((weight >= 0).all())


def magnified_layers(program: Program, flow: Flow) -> Findings:
    """The layers before a steep singularity, unless calibration saw the values stay well away from it."""
    findings = Findings()
    for singularity in find_singularities(program):
        if (seen := program.statistics.tensor_stats.get(singularity.key)) is not None:
            least, most = sorted((seen.low - singularity.location, seen.high - singularity.location), key=abs)
            if least * most > 0 and abs(most) <= _SAFE_SPREAD * abs(least):
                continue
        op = singularity.node.kind.removeprefix("aten::")
        reason = Reason.plain(f"the {op} after it would magnify its rounding near zero")
        findings.exact.update(dict.fromkeys(layers_before(singularity, flow), reason))
    return findings
