"""Gives the operands of a concatenation its own range, so that joining them is a plain copy."""

from ...analysis import effects
from ...ir import Node, Value
from ...ops import table
from ...ops.traits import Trait
from ...program import Program
from ...quant.precision import Scheme
from ...quant.statistics import result_key
from ...range_analysis.joins import loses_an_operand

_CatsAndProducers = tuple[list[Node], list[Node]]


def share_concatenated_ranges(program: Program) -> bool:
    """Give an operand that only concatenations use their range, which it would be requantized to anyway."""
    ranges, changed = program.ranges, False
    for cats, producers in _groups(program):
        usable = [seen for cat in cats if (seen := ranges.usable(result_key(cat.name)))]
        if len(usable) == len(cats) and all(_may_share(cat, program) for cat in cats):
            lows, highs = zip(*(each.qparams.limits for each in usable), strict=True)
            common = usable[0].with_limits(min(lows), max(highs))
            if any(loses_an_operand(cat, common.qparams.scale, program) for cat in cats):
                continue
            for node in (*cats, *producers):
                own = ranges.get(result_key(node.name))
                if own and own.finite and own.dtype == common.dtype and _may_share(node, program):
                    ranges[result_key(node.name)] = common
            changed = True
    return changed


def _may_share(node: Node, program: Program) -> bool:
    request = program.requests.get(node.name)
    return (
        request is not None
        and request.scheme is Scheme.STATIC
        and not (request.from_qconfig or request.float_output)
    )


def _groups(program: Program) -> list[_CatsAndProducers]:
    """Concatenations that have operands in common, and the ops that make those operands."""
    group_of: dict[Node, _CatsAndProducers] = {}
    groups: list[_CatsAndProducers] = []
    for cat in program.walk():
        op_def = table.lookup(cat)
        if op_def is None or op_def.name != "cat" or cat.name not in program.requests:
            continue
        producers = [producer for value in op_def.activations(cat) if (producer := _producer(value))]
        group = next((group_of[producer] for producer in producers if producer in group_of), None)
        if group is None:
            groups.append(group := ([], []))
        group[0].append(cat)
        group[1].extend(producer for producer in producers if producer not in group_of)
        group_of.update({producer: group_of.get(producer, group) for producer in producers})
    return groups


def _producer(value: Value) -> Node | None:
    """The op whose result's range the value has, if concatenations alone use it."""
    users = effects.data_users(value)
    if not all(
        u.kind == "prim::ListConstruct" and [c.kind for c in u.output.users] == ["aten::cat"] for u in users
    ):
        return None
    while table.has(value.node, Trait.COMMUTES_WITH_CLIPPING):
        value = value.node.inputs[0]
        if len(effects.data_users(value)) > 1:
            return None
    return value.node if value.node.name else None
