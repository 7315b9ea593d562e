"""Makes float ops between kernels work in place, which keeps their tensors in the cache.

This undoes ``functionalize`` once lowering is done, and so applies to more than was in place before.
"""

from ...analysis import effects
from ...ir import Constant, Node, Value, namespaces, signatures
from ...ops import table
from ...ops.traits import Trait
from ...program import Program

_FUSED = "quantized::linear_dynamic"


def reuse_memory(program: Program) -> bool:
    """Let an activation, or a smoothing multiply, overwrite a kernel's result that nothing else needs."""
    changed = False
    for node in program.walk():
        is_candidate = table.has(node, Trait.RUNS_IN_PLACE) or (
            node.kind == "aten::mul" and node.name.endswith("/smooth")
        )
        in_place = signatures.find(f"{node.kind}_.{node.overload}") if is_candidate else None
        if in_place is not None and _is_spare(node.inputs[0], node):
            node.kind, node.signature = in_place.kind, in_place
            changed = True
    return changed


def _passes_memory_on(node: Node) -> bool:
    """Whether the op is a view of all of its operand.

    A new tensor would be dense, which other views are not, and what follows may rely on that.
    """
    return table.has(node, Trait.VIEW) and not table.has(node, Trait.CUTS) and node.kind != "aten::expand"


def _is_spare(value: Value, user: Node) -> bool:
    """Whether the value is a kernel's result, which has reached ``user`` by a single path."""
    while (
        not isinstance(value, Constant)
        and effects.data_users(value) == [user]
        and value.node.block is user.block
    ):
        user = value.node
        if _is_own_kernel(user) or (user.kind == _FUSED and value.node.block.owner):
            return True
        if user.kind == "prim::If" and len(user.outputs) == 1:
            return all(_is_spare(block.results[0], block.end) for block in user.blocks)
        written = effects.written_inputs(user)
        if not (written or _passes_memory_on(user)):
            return False
        value = written[0] if written else user.inputs[0]
    return False


def _is_own_kernel(node: Node) -> bool:
    """Whether the node is one of a target's own ops, and gives no mere view of an input."""
    if node.signature is None or not namespaces.is_declared(node.kind):
        return False
    return all(result.written or not result.aliased for result in node.signature.returns)
