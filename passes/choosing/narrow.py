"""Chooses the layers and tables whose weights get fewer than 8 bits, if the user asks for that."""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace

from ..accuracy.bases import Trial
from ..analysis.flow import Flow
from ..ir import Node, Value
from ..ir.data import identity
from ..ops import table
from ..planning.passes import target_of
from ..program import Program
from ..quant.formats import WeightFormat
from ..quant.request import Scheme

# A layer suffers if its error is this many times the median. The worst are spared, up to a share of weights.
_SUFFERING = 1.5
_MOST_SPARED = 0.05
# A table's errors enter every layer, which only one with this share of the weights makes up for.
_LARGE_TABLE = 0.1


def narrow_weights(program: Program) -> bool:
    """Give automatic layers weights of ``weight_bits``, but for the last ones and those that suffer most."""
    if program.options.weight_bits == 8:
        return False
    formats = dict(_narrow_formats(program))
    reasons = dict(_by_role(list(formats), program))
    reasons |= _suffering({node: each for node, each in formats.items() if node not in reasons}, program)
    # A weight that ops share is stored once only if all of them round it alike.
    shared = {identity(node.const("weight")): node for node in reasons}
    for node, narrow in formats.items():
        request, twin = program.requests[node.name], shared.get(identity(node.const("weight")))
        if twin is None:
            program.requests[node.name] = replace(request, weight_format=narrow)
        else:
            reason = reasons.get(node) or f"it shares them with {twin.name}"
            program.requests[node.name] = replace(request, reason=f"its weights keep 8 bits, as {reason}")
    return bool(formats)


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


def _suffering(formats: dict[Node, WeightFormat], program: Program) -> dict[Node, str]:
    """The layers that lose most on the synthetic rows. Those with one input go together, to be merged."""
    siblings: dict[Value, list[Node]] = defaultdict(list)
    errors: dict[Node, float] = {}
    for node, narrow in formats.items():
        if program.requests[node.name].scheme is Scheme.DYNAMIC and (
            trial := Trial.of([node], program, narrow)
        ):
            siblings[node.inputs[0]].append(node)
            errors[node] = trial.best_basis()[1]
    if not errors:
        return {}
    typical, room = statistics.median(errors.values()), _MOST_SPARED * _size(list(formats))
    ranked = [(statistics.mean(errors[node] for node in group), group) for group in siblings.values()]
    reasons: dict[Node, str] = {}
    for error, group in sorted(ranked, key=lambda pair: -pair[0]):
        if error > _SUFFERING * typical > 0 and _size(group) <= room:
            room -= _size(group)
            reasons |= dict.fromkeys(group, f"fewer cost it {error / typical:.1f} times the usual noise")
    return reasons


def _size(nodes: list[Node]) -> int:
    sizes: dict[Hashable, int] = {identity(n.const("weight")): n.const("weight").numel() for n in nodes}
    return sum(sizes.values())
