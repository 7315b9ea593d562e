"""Writes new nodes at one point of a block."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from . import reader, signatures, types
from .graph import GET_STATE, Constant, Node, Value
from .signatures import REQUIRED, Signature
from .types import Type


class Builder:
    """Inserts before ``anchor``. New nodes take the module path of ``source``.

    Wherever a value is expected, plain Python data stands for a constant.
    """

    def __init__(self, anchor: Node, source: Node | None = None) -> None:
        self.anchor = anchor
        self.path = (source or anchor).path

    @classmethod
    def after(cls, node: Node) -> Builder:
        return cls(node.next, node)

    def node(
        self,
        kind: str,
        inputs: Iterable[Any],
        output_types: Iterable[Type],
        signature: Signature | None = None,
        **attrs: Any,
    ) -> Node:
        node = Node(kind, [self.value(x) for x in inputs], output_types, signature, attrs, self.path)
        node.move_before(self.anchor)
        return node

    def invoke(self, name: str, /, *args: Any, **kwargs: Any) -> Node:
        """Apply the operator ``namespace::op.overload``, with its defaults filled in."""
        signature = signatures.find(name)
        if signature is None:
            raise LookupError(f"torch has no operator {name}")
        given = dict(zip(signature.positions, args, strict=False)) | kwargs
        if len(given) != len(args) + len(kwargs) or given.keys() - signature.positions.keys():
            raise TypeError(f"{name} does not take these arguments")
        inputs = []
        for argument in signature.arguments:
            data = given.get(argument.name, argument.default)
            if data is REQUIRED:
                raise TypeError(f"{name} needs {argument.name}")
            inputs.append(self.value(data, argument.type))
        return self.node(signature.kind, inputs, [r.type for r in signature.returns], signature)

    def op(self, name: str, /, *args: Any, **kwargs: Any) -> Value:
        """``invoke`` for an operator with one result."""
        return self.invoke(name, *args, **kwargs).output

    def value(self, data: Any, declared: Type = None) -> Value:
        if isinstance(data, Value):
            return data
        if isinstance(data, list) and any(isinstance(item, Value) for item in data):
            items = [self.value(item) for item in data]
            return self.node("prim::ListConstruct", items, [types.list_of(items[0].type)]).output
        return Constant(data, declared if isinstance(data, list) else None)

    def state(self, path: str, type_: Type) -> Value:
        return self.node(GET_STATE, [], [type_], path=path).output

    def attribute(self, holder: Value, name: str, type_: Type) -> Value:
        return self.node("prim::GetAttr", [holder], [type_], name=name).output

    def call_method(
        self, receiver: Value, name: str, args: Sequence[Any], returns: Type = types.NONE
    ) -> Value:
        return self.node("prim::CallMethod", [receiver, *args], [returns], name=name).output

    def inline(self, function: Callable[..., Any], *args: Any) -> Value:
        """Splice in the body of a Python function that TorchScript can compile."""
        body = reader.read_function(function)
        arguments = [self.value(x, p.type) for x, p in zip(args, body.parameters, strict=True)]
        before = self.anchor.prev
        (result,) = body.copy_before(self.anchor, arguments)
        node = before.next
        while node is not self.anchor:
            for new in (node, *(inner for block in node.blocks for inner in block.walk())):
                new.path = self.path
            node = node.next
        return result

    def choose(
        self, condition: Value, then: Callable[[Builder], Value], otherwise: Callable[[Builder], Value]
    ) -> Value:
        """``then(...) if condition else otherwise(...)``"""
        branch = self.node("prim::If", [condition], [None])
        for build in (then, otherwise):
            block = branch.add_block()
            block.end.set_inputs([build(Builder(block.end, branch))])
        branch.output.type = branch.blocks[0].results[0].type
        return branch.output

    def repeat(
        self,
        times: Value,
        initial: Sequence[Value],
        step: Callable[[Builder, Value, list[Value]], list[Value]],
    ) -> list[Value]:
        """``for index in range(times): values = step(..., index, values)``"""
        carried = [value.type for value in initial]
        loop = self.node("prim::Loop", [times, True, *initial], carried)
        body = loop.add_block([types.INT, *carried])
        index, *values = body.parameters
        body.end.set_inputs([Constant(True), *step(Builder(body.end, loop), index, values)])
        return loop.outputs
