"""Which values may be written to, by anything, at any time.

Values that may share memory fall in one class, by union-find, and a container is in the class of
its elements. The analysis ignores order, so it is linear and errs on the side of "written".
"""

from collections.abc import Hashable, Iterable

from ..ir import Constant, Node, Value, types
from ..ir.data import memory_of
from ..ir.graph import GET_STATE, SET_STATE
from ..program import Program
from . import effects
from .disjoint_sets import DisjointSets

_ARGUMENTS = object()


class Aliases:
    """A snapshot of the analysis. A value that is created later counts as written."""

    def __init__(self, program: Program) -> None:
        self._classes = DisjointSets()
        self._tensor_writes: list[Hashable] = []
        self._container_writes: list[Hashable] = []
        self._resizes: list[Hashable] = []
        self._opaque_inputs: list[Hashable] = []
        self._escapes: list[Hashable] = [_ARGUMENTS]
        self.assigned = set(program.preserved)
        for path, slot in program.state.items():
            self._classes.merge([path, *memory_of(slot.value)])
        self._tensor_writes += program.preserved
        self._container_writes += program.preserved
        for method in program.methods.values():
            self._classes.merge([_ARGUMENTS, *_mutable(method.body.parameters)])
            self._escapes += _mutable(method.body.results)
            for node in method.body.walk():
                self._visit(node)
        self._written_tensors = {self._classes.find(key) for key in self._tensor_writes}
        self._written_containers = {self._classes.find(key) for key in self._container_writes}
        self._resized = {self._classes.find(key) for key in self._resizes}
        self._reshaped = self._resized | {self._classes.find(key) for key in self._opaque_inputs}
        self._escaping = {self._classes.find(key) for key in self._escapes}

    def is_written(self, value: Value) -> bool:
        """Whether the value, or anything in it, may change after it is defined."""
        if isinstance(value, Constant) or not types.is_mutable(value.type):
            return False
        if value not in self._classes or self._classes.find(value) in self._written_tensors:
            return True
        return types.holds_container(value.type) and self.is_edited(value)

    def is_edited(self, container: Value) -> bool:
        """Whether the container may gain, lose or swap elements."""
        return container not in self._classes or self._classes.find(container) in self._written_containers

    def is_reshaped(self, tensor: Value) -> bool:
        """Whether the tensor's sizes or strides may change after it is defined."""
        return tensor not in self._classes or self._classes.find(tensor) in self._reshaped

    def is_resized(self, tensor: Value) -> bool:
        """As ``is_reshaped``, trusting a call or a custom op to write only what its schema says."""
        return tensor not in self._classes or self._classes.find(tensor) in self._resized

    def escapes(self, value: Value) -> bool:
        """Whether the caller or the model's state may hold on to the value's memory."""
        return types.is_mutable(value.type) and self._classes.find(value) in self._escaping

    def may_alias(self, first: Value, second: Value) -> bool:
        if first not in self._classes or second not in self._classes:
            return True
        return self._classes.find(first) == self._classes.find(second)

    def _visit(self, node: Node) -> None:
        outputs = _mutable(node.outputs)
        for output in outputs:
            self._classes.find(output)
        if node.kind in (GET_STATE, SET_STATE):
            self._classes.merge([node.attrs["path"], *_mutable(node.inputs), *outputs])
            if node.kind == SET_STATE:
                self.assigned.add(node.attrs["path"])
                self._escapes.append(node.attrs["path"])
        elif node.kind == "prim::If":
            for merged in zip(node.outputs, *(block.results for block in node.blocks), strict=True):
                self._classes.merge(_mutable(merged))
        elif node.kind == "prim::Loop":
            (body,) = node.blocks
            carried = (node.outputs, node.inputs[2:], body.parameters[1:], body.results[1:])
            for merged in zip(*carried, strict=True):
                self._classes.merge(_mutable(merged))
        elif effects.is_opaque(node):
            touched = _mutable(node.inputs)
            self._classes.merge(touched + outputs)
            self._escapes += touched
            self._container_writes += touched
            if node.kind != "prim::SetAttr":
                self._tensor_writes += touched
                self._opaque_inputs += touched
                self._resizes += _mutable(effects.written_inputs(node))
        else:
            self._visit_op(node, outputs)

    def _visit_op(self, node: Node, outputs: list[Value]) -> None:
        for value in _mutable(effects.written_inputs(node)):
            if not value.is_tensor:
                self._classes.merge(_mutable(node.inputs))
                self._container_writes.append(value)
            if value.is_tensor or node.kind.startswith("aten::_foreach"):
                self._tensor_writes.append(value)
            if value.is_tensor and effects.may_reshape(node):
                self._resizes.append(value)
        if not outputs or effects.returns_fresh_tensors(node):
            return
        sources: Iterable[Value] = node.inputs
        if node.signature and node.signature.returns_alias and node.inputs and node.inputs[0].is_tensor:
            declared = zip(node.inputs, node.signature.arguments, strict=False)
            sources = [value for value, argument in declared if argument.aliased] or sources
        self._classes.merge(outputs + _mutable(sources))


def _mutable(values: Iterable[Value]) -> list[Value]:
    return [v for v in values if not isinstance(v, Constant) and types.is_mutable(v.type)]
