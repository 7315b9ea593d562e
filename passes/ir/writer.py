"""Translates the IR into torch's graphs, and runs single nodes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import types
from .graph import GET_STATE, SET_STATE, Block, Constant, Node, Value

_C: Any = torch._C

_ATTRIBUTE_SETTERS = {str: "s_", int: "i_", bool: "i_", float: "f_"}
_JOINS = {f"aten::{name}" for name in ("cat", "stack", "vstack", "hstack", "dstack", "broadcast_tensors")}


class GraphWriter:
    """Appends a block's nodes to a torch graph whose first input is the module.

    ``stored_at`` gives the attribute that holds a constant, or None for one that goes in the graph.
    ``type_at`` gives the type of the attribute at a path.
    """

    def __init__(
        self,
        graph: Any,
        stored_at: Callable[[Constant], str | None],
        type_at: Callable[[str], types.Type],
    ) -> None:
        self.graph = graph
        self.stored_at = stored_at
        self.type_at = type_at
        self.values: dict[Value, Any] = {}
        self.literals: dict[tuple[str, str], Any] = {}

    def write(self, block: Block) -> None:
        self.module, *parameters = self.graph.inputs()
        self.values.update(zip(block.parameters, parameters, strict=True))
        self._write_block(block, self.graph, self.graph.return_node())

    def _write_block(self, block: Block, target: Any, end: Any) -> None:
        for node in block:
            if node.kind in _JOINS and is_join_operand(node.inputs[0].node):
                self._write_node(node.inputs[0].node, end)
            if not is_join_operand(node):
                self._write_node(node, end)
        for result in block.results:
            target.registerOutput(self._value(result, end))

    def _write_node(self, node: Node, end: Any) -> None:
        inputs = [self._value(value, end) for value in node.inputs]
        if node.kind == GET_STATE:
            self.values[node.output] = self._attribute(node.attrs["path"], end)
            return
        if node.kind == SET_STATE:
            owner, _, name = node.attrs["path"].rpartition(".")
            inputs.insert(0, self._attribute(owner, end))
            self.graph.create("prim::SetAttr", inputs, 0).insertBefore(end).s_("name", name)
            return
        new = _create(self.graph, node, inputs).insertBefore(end)
        for block in node.blocks:
            inner = new.addBlock()
            for parameter in block.parameters:
                self.values[parameter] = inner.addInputToBlock().setType(parameter.type)
            self._write_block(block, inner, inner.returnNode())
        self.values.update(zip(node.outputs, new.outputs(), strict=True))

    def _attribute(self, path: str, end: Any) -> Any:
        if not path:
            return self.module
        owner, _, name = path.rpartition(".")
        get = self.graph.create("prim::GetAttr", [self._attribute(owner, end)], 1).insertBefore(end)
        return get.s_("name", name).output().setType(self.type_at(path))

    def _value(self, value: Value, end: Any) -> Any:
        if not isinstance(value, Constant):
            return self.values[value]
        if (path := self.stored_at(value)) is not None:
            return self._attribute(path, end)
        if isinstance(value.data, torch.Tensor):
            return self._literal(value.data.detach().clone())
        if value.data == []:
            empty = self.graph.create("prim::ListConstruct", [], 1).insertBefore(end)
            return empty.output().setType(value.type)
        key = (str(value.type), repr(value.data))
        if key not in self.literals:
            self.literals[key] = self._literal(value.data)
        return self.literals[key]

    def _literal(self, data: Any) -> Any:
        literal = self.graph.insertConstant(data)
        literal.node().moveAfter(self.graph.param_node())
        return literal


def is_join_operand(node: Node) -> bool:
    """Whether this builds a list for one cat or stack alone, and so must be written right before it.

    Torch takes such a list to be read when it is built, and drops writes to its items in between.
    """
    if node.kind != "prim::ListConstruct" or len(users := node.output.users) != 1:
        return False
    return users[0].kind in _JOINS and users[0].inputs[0] is node.output


def _create(graph: Any, node: Node, inputs: list[Any]) -> Any:
    if node.kind == "prim::Constant":
        return graph.createClone(next(node.attrs["graph"].nodes()), lambda value: value)
    new = graph.create(node.kind, inputs, len(node.outputs))
    if node.kind == "aten::warn":
        # The interpreter crashes on a warning that has no place in a source file.
        new.copyMetadata(next(_compiled_stub().nodes()))
    for output, value in zip(new.outputs(), node.outputs, strict=True):
        output.setType(value.type)
    for name, data in node.attrs.items():
        if isinstance(data, _C.Graph):
            new.g_(name, data.copy())
        elif isinstance(data, list):
            getattr(new, "tys_" if isinstance(data[0], _C.Type) else "is_")(name, data)
        else:
            getattr(new, _ATTRIBUTE_SETTERS[type(data)])(name, data)
    return new


@functools.cache
def _compiled_stub() -> Any:
    return _C.CompilationUnit("def stub(x):\n  return -x\n").stub.graph.copy()


def identity_graph(type_: types.Type) -> Any:
    graph = _C.Graph()
    graph.registerOutput(graph.addInput().setType(type_))
    return graph


def evaluate(node: Node, arguments: Sequence[Any]) -> list[Any] | None:
    """What ``node`` returns for these arguments, or None if it raises or is random."""
    graph = _C.Graph()
    inputs = [graph.addInput().setType(value.type) for value in node.inputs]
    new = graph.appendNode(_create(graph, node, inputs))
    for output in new.outputs():
        graph.registerOutput(output)
    try:
        if new.isNondeterministic():
            return None
        with torch.no_grad():
            results = _C._jit_interpret_graph(graph, tuple(arguments))
    except (RuntimeError, IndexError, ValueError, torch.jit.Error):
        return None
    return [results] if len(node.outputs) == 1 else list(results)
