"""Makes float ops between kernels work in place, which keeps their tensors in the cache.

This undoes ``functionalize`` once lowering is done, and so applies to more than was in place before.
"""

from ...analysis import liveness
from ...ir import Node, Role, namespaces, signatures
from ...ops import table
from ...ops.traits import Trait
from ...program import Program


def reuse_memory(program: Program) -> bool:
    """Let an activation, or a smoothing multiply, overwrite a kernel's result that nothing else needs."""
    changed = False
    for node in program.walk():
        is_candidate = table.has(node, Trait.RUNS_IN_PLACE) or node.role is Role.SMOOTHING
        in_place = signatures.find(f"{node.kind}_.{node.overload}") if is_candidate else None
        if in_place is not None and liveness.can_overwrite(node.inputs[0], node, _is_kernel):
            node.kind, node.signature = in_place.kind, in_place
            changed = True
    return changed


def _is_kernel(node: Node) -> bool:
    """Whether the node is a kernel that a target emitted, and its result is no view of an input."""
    if node.signature is not None and namespaces.is_declared(node.kind):
        return all(result.written or not result.aliased for result in node.signature.returns)
    return node.kind == "quantized::linear_dynamic" and node.block.owner is not None
