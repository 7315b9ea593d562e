"""Tells whether a lowered program has anything left for the rewrites in C++.

They may have to be compiled first, which takes half a minute, and most programs give them nothing
to do. Each test here is true wherever its rewrite can fire, and seldom elsewhere.
"""

from ..ir import Node, constant, namespaces
from ..program import Program


def has_leftovers(program: Program) -> bool:
    return any(
        _requantizes(node) or _is_unfused_relu(node) or _is_redundant_copy(node) for node in program.walk()
    )


def _requantizes(node: Node) -> bool:
    """Whether ``cancel_requantization`` may drop the node. It needs constant qparams."""
    if node.kind != "aten::quantize_per_tensor" or not node.inputs[0].made_by("aten::dequantize"):
        return False
    return isinstance(constant(node.inputs[1]), float)


def _is_unfused_relu(node: Node) -> bool:
    """Whether ``fuse_relu`` may fuse the node."""
    return (
        node.kind in ("aten::relu", "aten::relu_") and namespaces.of(node.inputs[0].node.kind) == "quantized"
    )


def _is_redundant_copy(node: Node) -> bool:
    """Whether ``remove_copies`` may drop the node. A clone must have no format, and only plain readers."""
    if node.kind == "aten::contiguous":
        return node.inputs[0].made_by("aten::contiguous") is not None
    if node.kind != "aten::clone" or constant(node.inputs[-1]) is not None:
        return False
    return all(namespaces.of(user.kind) in ("aten", "quantized") for user in node.output.users)
