"""Finds the layers and embeddings that can have weights of fewer than 8 bits, and those that should not."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace

from ..analysis.flow import Flow
from ..ir import Node, Value
from ..ir.data import identity
from ..ops import table
from ..planning.passes import target_of
from ..program import Program
from ..quant.formats import WeightFormat
from ..quant.precision import Scheme
from ..reasons import Reason

# An embedding's errors reach every layer, so it gets fewer bits only if it has this fraction of the weights.
_LARGE_EMBEDDING = 0.1


def formats(program: Program) -> dict[Node, WeightFormat]:
    """The format of ``weight_bits`` for each automatic op whose kernel has one."""
    found, bits = {}, program.settings.weight_bits
    for name, node in program.named_nodes().items():
        request, op_def = program.requests.get(name), table.lookup(node)
        if request and request.is_automatic and op_def and op_def.weights == ("weight",):
            weight_format = target_of(program).format_with(bits, op_def.name, request.scheme)
            if weight_format and op_def.matrices(node):
                found[node] = weight_format
    return found


def keep_8_bits(reasons: Mapping[str, Reason], program: Program) -> None:
    """Take the low-bit format from these ops. A shared weight is stored once only if all its ops follow."""
    nodes = program.named_nodes()
    owners = {identity(nodes[name].const("weight")): name for name in reasons}
    for node in formats(program):
        if owner := owners.get(identity(node.const("weight"))):
            reason = reasons.get(node.name) or Reason("it shares them with {op}", op=owner)
            reason = reason.within("its weights keep 8 bits, as ")
            request = program.requests[node.name]
            program.requests[node.name] = replace(request, weight_format=None, reason=reason)


def sensitive_ops(nodes: list[Node], program: Program) -> dict[str, Reason]:
    """The last layers and the small embeddings, with the reasons that they keep 8 bits."""
    layers = [node for node in program.walk() if table.describe(node).weights]
    hidden = Flow(program).before(node.inputs[0] for node in layers)
    total, reasons = weight_count(nodes), {}
    for node in nodes:
        if not table.describe(node).is_embedding:
            if node.output not in hidden:
                reasons[node.name] = Reason("it is a last layer")
        elif weight_count([node]) < _LARGE_EMBEDDING * total:
            reasons[node.name] = Reason("the table is small")
    return reasons


def linear_layers(program: Program) -> list[Node]:
    """The automatic linear layers that have low-bit weights."""
    return [node for node in _low_bit_ops(program) if program.requests[node.name].scheme is Scheme.DYNAMIC]


def by_input(layers: Iterable[Node]) -> list[list[Node]]:
    """Layers with one input go together, so that they can be merged."""
    siblings: dict[Value, list[Node]] = defaultdict(list)
    for layer in layers:
        siblings[layer.inputs[0]].append(layer)
    return list(siblings.values())


def total_weight_count(program: Program) -> int:
    return weight_count(_low_bit_ops(program))


def _low_bit_ops(program: Program) -> list[Node]:
    return [node for node in formats(program) if program.requests[node.name].bits < 8]


def weight_count(nodes: list[Node]) -> int:
    sizes: dict[Hashable, int] = {identity(n.const("weight")): n.const("weight").numel() for n in nodes}
    return sum(sizes.values())
