"""Gives the operands of a concatenation its own range, so that joining them is a plain copy."""

from ...analysis import effects
from ...hazards.parts import loses_a_part
from ...ir import Node, Value
from ...ops import table
from ...program import Program
from ...quant.evidence import result_key
from ...quant.request import Scheme

_Family = tuple[list[Node], list[Node]]

# Clipping before one of these is the same as clipping after it. That is not so for an average.
_PICKS_VALUES = ("shape", "pad", "max_pool", "clamp")


def share_concatenated_ranges(program: Program) -> bool:
    """An operand that only concatenations use would be rounded to their range in any case."""
    observations, changed = program.evidence.observations, False
    for cats, makers in _families(program):
        seen = [observations.get(result_key(cat.name)) for cat in cats]
        usable = [each for each in seen if each is not None and each.finite and each.dtype is not None]
        if len(usable) == len(cats) and all(_may_share(cat, program) for cat in cats):
            low, high = (
                pick(each.qparams.limits[end] for each in usable) for end, pick in enumerate((min, max))
            )
            common = usable[0].with_range(low, high)
            if any(loses_a_part(cat, common.qparams.scale, program.evidence) for cat in cats):
                continue
            for node in (*cats, *makers):
                own = observations.get(result_key(node.name))
                if own and own.finite and own.dtype == common.dtype and _may_share(node, program):
                    observations[result_key(node.name)] = common
            changed = True
    return changed


def _may_share(node: Node, program: Program) -> bool:
    request = program.requests.get(node.name)
    if node.name in program.evidence.unrounded:
        return False
    return request is not None and request.scheme is Scheme.STATIC and not request.literal


def _families(program: Program) -> list[_Family]:
    """Concatenations that have operands in common, and the ops that make those operands."""
    family_of: dict[Node, _Family] = {}
    families: list[_Family] = []
    for cat in program.walk():
        entry = table.lookup(cat)
        if entry is None or entry.name != "cat" or cat.name not in program.requests:
            continue
        makers = [maker for value in entry.activations(cat) if (maker := _maker(value))]
        family = next((family_of[maker] for maker in makers if maker in family_of), None)
        if family is None:
            families.append(family := ([], []))
        family[0].append(cat)
        family[1].extend(maker for maker in makers if maker not in family_of)
        family_of.update({maker: family_of.get(maker, family) for maker in makers})
    return families


def _maker(value: Value) -> Node | None:
    """The op whose result's range the value has, if concatenations alone use it."""
    users = effects.data_users(value)
    if not all(
        u.kind == "prim::ListConstruct" and [c.kind for c in u.output.users] == ["aten::cat"] for u in users
    ):
        return None
    while _picks_values(value.node):
        value = value.node.inputs[0]
        if len(effects.data_users(value)) > 1:
            return None
    return value.node if value.node.name else None


def _picks_values(node: Node) -> bool:
    entry = table.lookup(node)
    return entry is not None and (
        entry.name in _PICKS_VALUES or node.kind.startswith("aten::upsample_nearest")
    )
