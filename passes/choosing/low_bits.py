"""Finds the layers and tables that can have weights of fewer than 8 bits, and those that should not."""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator

from ..accuracy import factors
from ..analysis.flow import Flow
from ..ir import Node, Value
from ..ir.data import identity
from ..layer_error import correlation_gain
from ..ops import table
from ..planning.passes import target_of
from ..program import Program
from ..quant.formats import WeightFormat
from ..quant.request import Scheme
from ..reasons import Reason

# A layer suffers if its error is this many times the median. The worst are spared, up to a share of weights.
_SUFFERING = 1.5
_MOST_SPARED = 0.05
# A table's errors enter every layer, which only one with this share of the weights makes up for.
_LARGE_TABLE = 0.1


def formats(program: Program) -> dict[Node, WeightFormat]:
    """The format of ``weight_bits`` for each automatic op whose kernel has one."""
    return dict(_narrow_formats(program))


def reasons_for_8_bits(formats: dict[Node, WeightFormat], program: Program) -> dict[Node, Reason]:
    reasons = {node: Reason(text) for node, text in _by_role(list(formats), program)}
    reasons |= _suffering({node: each for node, each in formats.items() if node not in reasons}, program)
    # A weight that ops share is stored once only if all of them quantize it alike.
    owners = {identity(node.const("weight")): node.name for node in reasons}
    sharers = {node: owner for node in formats if (owner := owners.get(identity(node.const("weight"))))}
    return {node: Reason("it shares them with {op}", op=owner) for node, owner in sharers.items()} | reasons


def _narrow_formats(program: Program) -> Iterator[tuple[Node, WeightFormat]]:
    for name, node in program.named_nodes().items():
        request, entry = program.requests.get(name), table.lookup(node)
        if (
            request
            and entry
            and request.is_automatic
            and entry.weights == ("weight",)
            and entry.matrices(node)
        ):
            narrow = target_of(program).format_with(program.options.weight_bits, entry.name, request.scheme)
            if narrow is not None:
                yield node, narrow


def _by_role(nodes: list[Node], program: Program) -> Iterator[tuple[Node, str]]:
    """The last layers and the small tables, with the reasons that they keep 8 bits."""
    layers = [node for node in program.walk() if table.describe(node).weights]
    hidden = Flow(program).before(node.inputs[0] for node in layers)
    total = _size(nodes)
    for node in nodes:
        if not table.describe(node).is_table:
            if node.output not in hidden:
                yield node, "it is a last layer"
        elif _size([node]) < _LARGE_TABLE * total:
            yield node, "the table is small"


def _suffering(formats: dict[Node, WeightFormat], program: Program) -> dict[Node, Reason]:
    """The layers that lose most on the synthetic rows. Those with one input go together, to be merged."""
    siblings: dict[Value, list[Node]] = defaultdict(list)
    errors: dict[Node, float] = {}
    for node, narrow in formats.items():
        if program.requests[node.name].scheme is Scheme.DYNAMIC and (
            found := factors.rotation([node], program, narrow)
        ):
            siblings[node.inputs[0]].append(node)
            errors[node] = found[1] / correlation_gain(node, program)
    if not errors:
        return {}
    typical, room = statistics.median(errors.values()), _MOST_SPARED * _size(list(formats))
    ranked = [(statistics.mean(errors[node] for node in group), group) for group in siblings.values()]
    reasons: dict[Node, Reason] = {}
    for error, group in sorted(ranked, key=lambda pair: -pair[0]):
        if error > _SUFFERING * typical > 0 and _size(group) <= room:
            room -= _size(group)
            reasons |= dict.fromkeys(
                group, Reason("fewer cost it {:.1f} times the usual noise", (error / typical,))
            )
    return reasons


def _size(nodes: list[Node]) -> int:
    sizes: dict[Hashable, int] = {identity(n.const("weight")): n.const("weight").numel() for n in nodes}
    return sum(sizes.values())
