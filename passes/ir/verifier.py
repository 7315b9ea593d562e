"""Checks the invariants that every pass may assume and must keep."""

from collections.abc import Container

from .graph import GET_STATE, SET_STATE, Block, Constant, Node, Value


class InvalidIR(Exception):
    pass


def verify_block(block: Block, state: Container[str], visible: set[Value]) -> None:
    """``state`` has the attributes' paths, and ``visible`` the values of the enclosing blocks."""
    local = list(block.parameters)
    visible.update(local)
    for node in (*block, block.end):
        for value in node.inputs:
            if not isinstance(value, Constant) and value not in visible:
                raise InvalidIR(f"{node} uses a result of {value.node} where it is not defined")
        if problem := _malformed(node, state):
            raise InvalidIR(f"{node} {problem}")
        for inner in node.blocks:
            verify_block(inner, state, visible)
        local += node.outputs
        visible.update(node.outputs)
    visible.difference_update(local)


def _malformed(node: Node, state: Container[str]) -> str | None:
    if node.kind in (GET_STATE, SET_STATE) and node.attrs["path"] not in state:
        return f"names the missing attribute {node.attrs['path']!r}"
    if node.kind == "prim::If":
        if [len(block.results) for block in node.blocks] != [len(node.outputs)] * 2:
            return "has branches that do not match its results"
    elif node.kind == "prim::Loop":
        (body,) = node.blocks
        counts = {len(node.inputs) - 2, len(body.parameters) - 1, len(body.results) - 1}
        if counts != {len(node.outputs)}:
            return "has a body that does not match its carried values"
    elif node.signature is not None:
        if len(node.inputs) < len(node.signature.arguments):
            return "has too few inputs"
        for argument, value in zip(node.signature.arguments, node.inputs, strict=False):
            if argument.type.kind() == "TensorType" and not value.is_tensor:
                return f"takes a {value.type} as its tensor {argument.name!r}"
    return None
