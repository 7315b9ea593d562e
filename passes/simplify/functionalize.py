"""Replaces an in-place op by its pure form where nothing else can see the write.

    %y = aten::conv2d(...)          %y = aten::conv2d(...)
    %_ = aten::relu_(%y)            %z = aten::relu(%y)
    return %y                       return %z

Later passes can then fuse and quantize it like any other op.
"""

from ..analysis import effects
from ..analysis.aliasing import Aliases
from ..analysis.tensors import TensorFacts
from ..ir import Node, Value, signatures, types
from ..ir.signatures import Signature
from ..ops import kinds, table
from ..ops.traits import Trait
from ..program import Program

_HAS_A_PURE_FORM = Trait.ACTIVATION | Trait.BROADCASTS | Trait.VIEW


def functionalize(program: Program) -> bool:
    """Turn in-place ops on private tensors into pure ones."""
    changed, facts = False, TensorFacts(Aliases(program), program.walk())
    for method in program.methods.values():
        order = {node: index for index, node in enumerate(method.body.walk_with_ends())}
        for node in method.body.walk():
            pure = _pure_form(node)
            if pure and _keeps_dtype(node, facts) and _is_private(node.inputs[0], node, order):
                written = node.inputs[0]
                written.replace_uses(node.output, [u for u in written.users if order[u] > order[node]])
                node.kind, node.signature = pure.kind, pure
                changed = True
    return changed


def _pure_form(node: Node) -> Signature | None:
    kind = kinds.functional(node.kind)
    has_pure_form = table.describe_functional(node).has(_HAS_A_PURE_FORM) or kind == "aten::detach"
    if kind == node.kind or not has_pure_form:
        return None
    if node.signature is None or not node.inputs[0].is_tensor:
        return None
    pure = signatures.find(f"{kind}.{node.overload}")
    return pure if pure and list(pure.positions) == list(node.signature.positions) else None


def _keeps_dtype(node: Node, facts: TensorFacts) -> bool:
    """``a.add_(b)`` has the dtype of ``a``, but ``a + b`` may have a wider one."""
    if table.describe_functional(node).has(Trait.BROADCASTS):
        others = [node.inputs[1]]
    else:
        others = [operand for operand in node.inputs[1:] if types.is_mutable(operand.type)]
    return all(_cannot_widen(node.inputs[0], other, node, facts) for other in others)


def _cannot_widen(written: Value, other: Value, node: Node, facts: TensorFacts) -> bool:
    if facts.same_dtype(written, other, node):
        return True
    dtype = facts.dtype(written, node)
    # A 0-d tensor promotes like a number, but only beside a tensor that is not 0-d.
    acts_as_number = facts.rank(other, node) == 0 and facts.least_rank(written, node) > 0
    return (types.is_number(other.type) or acts_as_number) and dtype is not None and dtype.is_floating_point


def _is_private(value: Value, write: Node, order: dict[Node, int]) -> bool:
    """Whether ``value`` is the only way to its memory when ``write`` runs."""
    earlier = [user for user in value.users if order[user] < order[write]]
    if not all(effects.returns_fresh_tensors(u) or effects.reads_only_metadata(u) for u in earlier):
        return False
    producer = value.node
    while table.has(producer, Trait.VIEW) or producer.kind == "aten::contiguous":
        viewed = producer.inputs[0]
        if effects.data_users(viewed) != [producer] or producer.kind == "aten::expand":
            return False
        producer = viewed.node
    return effects.returns_fresh_tensors(producer) and producer.block is write.block
