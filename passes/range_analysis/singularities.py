"""Finds what feeds a log, a root or a division. Near zero these magnify any rounding without bound."""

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

# Values that are at most this many times the least of them stay several steps away from zero.
_SAFE_SPREAD = 32.0
_TINY_FLOOR = 0.01
# Each element of their results is one of their operands', or a sum of products of those.
_PICKS_OR_CONTRACTS = kinds.aten("amax amin max min minimum where einsum")


@dataclass(frozen=True)
class Singularity:
    """Input ``index`` of ``node`` must keep away from ``place``. A square root is not ``steep``."""

    node: Node
    index: int = 0
    steep: bool = True
    place: float = 0.0

    @property
    def operand(self) -> Value:
        return self.node.inputs[self.index]

    @property
    def key(self) -> str:
        return operand_key(self.node.name, self.index)


def find_singularities(program: Program) -> Iterator[Singularity]:
    for node in program.walk():
        pole = _pole(node)
        if pole is not None and pole.operand.is_tensor and not isinstance(pole.operand, Constant):
            yield pole


def _pole(node: Node) -> Singularity | None:
    kind = kinds.functional(node.kind)
    if _is_log(node) or kind in kinds.aten("rsqrt reciprocal"):
        return Singularity(node, place=-1.0 if kind == "aten::log1p" else 0.0)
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
    """The ops that keep a value off a pole, as ``clamp(min=1e-5)`` does, and those up to the pole."""

    def passes(edge: Edge) -> bool:
        return _keeps_small(edge) or table.has(edge.node, Trait.SUMS)

    operands = [pole.operand for pole in find_singularities(program)]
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


def layers_before(pole: Singularity, flow: Flow) -> list[Node]:
    """The layers whose noise a steep pole magnifies.

    A log is followed back through sums, picks and filter banks, as that is how a spectrum is made.
    A division by a sum is a norm, which is no smaller than what it divides.
    """

    def passes(edge: Edge) -> bool:
        return _keeps_small(edge) or (_is_log(pole.node) and _makes_a_spectrum(edge.node))

    values = flow.before([pole.operand], passes) if pole.steep else set()
    return [value.node for value in values if is_layer(value.node)]


def _makes_a_spectrum(node: Node) -> bool:
    if table.has(node, Trait.SUMS) or node.kind in _PICKS_OR_CONTRACTS:
        return True
    return table.describe_functional(node).has(Trait.GATHERS) or _is_filter_bank(node)


def _is_filter_bank(node: Node) -> bool:
    weight = node.const("weight") if is_layer(node) else None
    return isinstance(weight, Tensor) and weight.is_floating_point() and bool((weight >= 0).all())


def magnified_layers(program: Program, flow: Flow) -> Findings:
    """The layers before a steep pole, unless calibration saw the values stay well away from it."""
    findings = Findings()
    for pole in find_singularities(program):
        if (seen := program.statistics.tensor_stats.get(pole.key)) is not None:
            least, most = sorted((seen.low - pole.place, seen.high - pole.place), key=abs)
            if least * most > 0 and abs(most) <= _SAFE_SPREAD * abs(least):
                continue
        op = pole.node.kind.removeprefix("aten::")
        reason = Reason.plain(f"the {op} after it would magnify its rounding near zero")
        findings.exact.update(dict.fromkeys(layers_before(pole, flow), reason))
    return findings
