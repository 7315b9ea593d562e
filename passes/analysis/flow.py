"""Which values' elements are computed from which, across branches, loops, containers and writes.

The analysis ignores order, so it is linear and errs on the side of "depends".
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ..ir import Constant, Node, Value, types
from ..ir.graph import GET_STATE, SET_STATE
from ..ops import table
from ..ops.traits import Trait
from ..program import Program
from . import effects

_INDICES = ("index", "indices", "offsets", "mask", "condition", "batch_sizes")


@dataclass(frozen=True)
class Edge:
    """``node`` computes ``result`` from ``source``, or writes ``source`` into it."""

    source: Value
    node: Node
    result: Value


Filter = Callable[[Edge], bool]


def is_differentiable(edge: Edge) -> bool:
    """Whether a gradient may pass back along the edge."""
    node = edge.node
    if table.has(node, Trait.NOT_DIFFERENTIABLE):
        return False
    if node.kind == "aten::to" and node.has_arg("dtype") and isinstance(node.const("dtype"), int):
        dtype = types.dtype_of_code(node.const("dtype"))
        return dtype is None or dtype.is_floating_point or dtype.is_complex
    return not is_index(edge.source, node)


def is_index(value: Value, user: Node) -> bool:
    """Whether the op reads the value only to pick elements of another."""
    return any(user.has_arg(name) and user.arg(name) is value for name in _INDICES)


class Flow:
    """A snapshot of a program's edges."""

    def __init__(self, program: Program) -> None:
        self.out_of: dict[Value, list[Edge]] = defaultdict(list)
        self.into: dict[Value, list[Edge]] = defaultdict(list)
        nodes = list(program.walk())
        for edge in (*(edge for node in nodes for edge in _edges(node)), *_through_state(nodes)):
            if _holds_elements(edge.source) and _holds_elements(edge.result):
                self.out_of[edge.source].append(edge)
                self.into[edge.result].append(edge)

    def after(self, values: Iterable[Value], follows: Filter = lambda edge: True) -> set[Value]:
        """These values, and all that is computed from them along the edges that ``follows`` accepts."""
        return closure(values, lambda value: (e.result for e in self.out_of[value] if follows(e)))

    def before(self, values: Iterable[Value], follows: Filter = lambda edge: True) -> set[Value]:
        """These values, and all that they are computed from along the edges that ``follows`` accepts."""
        return closure(values, lambda value: (e.source for e in self.into[value] if follows(e)))


def closure(values: Iterable[Value], neighbours: Callable[[Value], Iterable[Value]]) -> set[Value]:
    reached = set(values)
    pending = list(reached)
    while pending:
        new = set(neighbours(pending.pop())) - reached
        reached |= new
        pending += new
    return reached


def _holds_elements(value: Value) -> bool:
    return not isinstance(value, Constant) and (types.is_mutable(value.type) or value.type == types.FLOAT)


def _edges(node: Node) -> Iterator[Edge]:
    if node.kind == "prim::If":
        for block in node.blocks:
            yield from (Edge(a, block.end, b) for a, b in zip(block.results, node.outputs, strict=True))
    elif node.kind == "prim::Loop":
        (body,) = node.blocks
        for carried in (node.outputs, body.parameters[1:]):
            yield from (Edge(a, node, b) for a, b in zip(node.inputs[2:], carried, strict=True))
            yield from (Edge(a, body.end, b) for a, b in zip(body.results[1:], carried, strict=True))
    elif not effects.reads_only_metadata(node) and not table.has(node, Trait.READS_NO_ELEMENTS):
        sources = node.inputs[:1] if table.has(node, Trait.READS_FIRST_ONLY) else node.inputs
        yield from (Edge(source, node, result) for source in sources for result in node.outputs)
        written = node.inputs if effects.is_opaque(node) else effects.written_inputs(node)
        for target in written:
            others = [source for source in sources if source is not target]
            yield from (Edge(source, node, base) for base in bases(target) for source in others)


def bases(value: Value) -> set[Value]:
    """The value, and the tensors and containers that it may be a view or an item of."""
    return {base for base in closure([value], _taken_from) if types.is_mutable(base.type)}


def _taken_from(value: Value) -> list[Value]:
    node = value.node
    if not types.is_mutable(value.type):
        return []
    if node.kind == "prim::If":
        return [block.results[node.outputs.index(value)] for block in node.blocks]
    if node.kind == "prim::Loop":
        return _carried(node, node.outputs.index(value))
    if node.kind == "prim::Param" and node.block.owner is not None:
        return _carried(node.block.owner, node.outputs.index(value) - 1)
    return [] if effects.returns_fresh_tensors(node) else list(node.inputs[:1])


def _carried(loop: Node, index: int) -> list[Value]:
    """What a loop's variable starts as, and what each iteration leaves in it."""
    return [loop.inputs[2 + index], loop.blocks[0].results[1 + index]]


def _through_state(nodes: list[Node]) -> Iterator[Edge]:
    reads: dict[str, list[Value]] = defaultdict(list)
    for node in nodes:
        if node.kind == GET_STATE:
            reads[node.attrs["path"]].append(node.output)
    for node in nodes:
        if node.kind == SET_STATE:
            yield from (Edge(node.inputs[0], node, read) for read in reads.get(node.attrs["path"], ()))
    # A write through one read of an attribute shows in the others.
    for first, *others in reads.values():
        for other in others:
            yield from (Edge(first, other.node, other), Edge(other, other.node, first))


def are_read_after(values: Iterable[Value], node: Node, besides: Iterable[Node] = ()) -> bool:
    """Whether the values could come from an op right after ``node``, if ``besides`` did not read them."""
    allowed = set(besides)
    while node is not node.block.end:
        node = node.next
        allowed |= {node, *(inner for block in node.blocks for inner in block.walk_with_ends())}
    return all(allowed.issuperset(value.users) for value in values)
