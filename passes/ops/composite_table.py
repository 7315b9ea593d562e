"""The composite ops that are known, and their decomposition.

    %s = aten::add(%x, %r, 1)
    %y = aten::layer_norm(%s, [8], w, b, eps)      %y, %s = composite::add_layer_norm(%x, %r, [8], w, b, eps)

The op exists only in the IR. Wherever no kernel takes it, it is replaced by its body.
"""

from collections.abc import Iterable, Sequence

from ..ir import Builder, Constant, Node, Value, constant, types
from .composite import Composite
from .transformer_blocks import COMPOSITES

_COMPOSITES = {composite.kind: composite for composite in COMPOSITES}


def register(composite: Composite) -> None:
    """Add a composite, which is preferred to those before it."""
    older = [each for each in registered() if each.name != composite.name]
    _COMPOSITES.clear()
    _COMPOSITES.update({each.kind: each for each in (composite, *older)})


def lookup(node: Node) -> Composite | None:
    return _COMPOSITES.get(node.kind)


def registered() -> list[Composite]:
    return list(_COMPOSITES.values())


def decompose(nodes: Iterable[Node]) -> None:
    """Replace each composite op among ``nodes`` by its body."""
    for node in nodes:
        if lookup(node):
            node.replace_with(*without_kernel(Builder(node), node))


def without_kernel(build: Builder, node: Node) -> list[Value]:
    """A float op's results from torch's own ops: a composite's body, or a copy of any other."""
    composite = lookup(node)
    if composite is None:
        return build.node(node.kind, node.inputs, [v.type for v in node.outputs], node.signature).outputs
    before = build.anchor.prev
    holder = build.node(
        "prim::TupleConstruct", unpacked(build, build.inline(composite.body, *node.inputs)), []
    )
    _specialize(before, holder)
    results = list(holder.inputs)
    holder.erase()
    return results


def unpacked(build: Builder, results: Value | Sequence[Value]) -> list[Value]:
    """The tensors that come alone, in a sequence, or as one value that is a tuple."""
    if not isinstance(results, Value):
        return list(results)
    if results.type.kind() != "TupleType":
        return [results]
    packing = results.made_by("prim::TupleConstruct")
    if packing is None or results.users:
        return build.node("prim::TupleUnpack", [results], results.type.elements()).outputs
    items = list(packing.inputs)
    packing.erase()
    return items


def _specialize(before: Node, after: Node) -> None:
    """Between two nodes, leave only the branches that the body's optional arguments select."""
    while before.next is not after:
        node = before.next
        if node.kind in ("aten::__is__", "aten::__isnot__") and _is_static_none_test(node):
            is_none = node.inputs[0].type == types.NONE
            node.replace_with(Constant(is_none == (node.kind == "aten::__is__")))
        elif node.kind == "prim::unchecked_cast" and node.inputs[0].type.isSubtypeOf(node.output.type):
            node.replace_with(node.inputs[0])
        elif node.kind == "prim::If" and isinstance(node.inputs[0], Constant):
            taken = node.blocks[0 if node.inputs[0].data else 1]
            for inner in taken:
                inner.move_before(node)
            node.replace_with(*taken.results)
        else:
            before = node


def _is_static_none_test(test: Node) -> bool:
    value, other = test.inputs
    return constant(other) is None and (value.type == types.NONE or not types.NONE.isSubtypeOf(value.type))
