"""The front end: a ScriptModule becomes a Program.

Each public method is interpreted with modules as compile-time values, so that calls on them are
inlined and their attributes become state, named by path::

    %conv = GetAttr["conv"](%self)         %w = state::get["conv.weight"]
    %y = CallMethod["forward"](%conv, %x)  %y = aten::conv2d(%x, %w, ...)  # conv

A module or object that is needed at run time, in a list say, stays whole and is called as before.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch

from ..bridge.assembler import Slot
from ..bridge.source import Member, Source, join
from ..errors import ModelError
from ..ir import Block, Builder, Constant, Node, Value, origins, reader, types, writer
from ..ir.data import Method, tensors_in
from ..ir.graph import SET_STATE
from ..notices import quiet
from . import manifest
from .attributes import keep_for_host
from .program import Program

MAX_DEPTH = 200


def flatten(
    model: torch.jit.ScriptModule, preserved: Iterable[str] = (), opaque: Iterable[str] = ()
) -> Program:
    """Read ``model`` without changing it.

    ``preserved`` names attributes to keep, and ``opaque`` names submodules not to inline.
    """
    with quiet():
        source = Source(model)
        kept_whole = set(opaque)
        while True:
            try:
                program = _Flattener(source, kept_whole).program(preserved)
                break
            except _NeededAtRunTime as needed:
                if not needed.member.home:
                    raise ModelError(
                        "The model passes itself around as a value, so its methods cannot be "
                        "flattened. Wrap it in a module that calls it, and quantize that."
                    ) from None
                kept_whole.add(needed.member.home)
        content = manifest.read(model)
        program.module_classes = content.get("classes", program.module_classes)
        keep_for_host(program, source, content.get("folded", ()))
    program.name_nodes()
    manifest.restore_paths(program, content)
    program.name_nodes(afresh=True)
    return program


class _NeededAtRunTime(Exception):
    def __init__(self, member: Member) -> None:
        self.member = member


@dataclass
class _IndexedChild:
    """A child of a ModuleList or ModuleDict, by an index known only at run time."""

    container: Member
    index: Value


_Operand: TypeAlias = Value | Member | _IndexedChild


@dataclass(frozen=True)
class _Frame:
    """Where inlined code comes from. ``origin`` is its call stack from the last public method."""

    path: str
    origin: str
    depth: int = 0


class _Flattener:
    def __init__(self, source: Source, opaque: set[str]) -> None:
        self.source = source
        self.opaque = opaque
        self.state: dict[str, Slot] = {}
        self.lifted: dict[Value, str] = {}
        self.public = source.method_names()

    def program(self, preserved: Iterable[str]) -> Program:
        methods = {name: self.method(name) for name in self.public}
        kept = {self.preserve(name) for name in preserved if name not in self.public}
        classes = self.source.module_classes()
        name = re.sub(r"\W", "_", classes[""].rsplit(".", 1)[-1])
        return Program(name, methods, self.state, classes, kept)

    def preserve(self, path: str) -> str:
        owner_path, _, name = path.rpartition(".")
        owner, member = self.source.members.get(owner_path), self.source.members.get(path)
        if member is not None and member.module is not None and path not in self.opaque:
            raise _NeededAtRunTime(member)
        type_ = member.type if member else owner and self.source.attribute_types(owner).get(name)
        if owner is None or type_ is None:
            raise ModelError(f"The model has no attribute or public method {path!r} to preserve.")
        return self.slot(owner, name, type_)

    def method(self, name: str) -> Method:
        root, frame = self.source.root, _Frame("", name)
        template = self.source.body(root, name)
        body = Block(value.type for value in template.parameters[1:])
        arguments: Sequence[_Operand] = body.parameters
        before, after = self.source.hooks() if name == "forward" else ([], [])
        for hook in before:
            arguments = self.pre_hook(hook, arguments, body.end)
        (result,) = self.inline(template, [root, *arguments], frame, body.end)
        for hook in after:
            packed = self.tuple(arguments, body.end)
            (changed,) = self.inline(hook, [root, packed, result], _Frame("", "hook"), body.end)
            result = result if self.value(changed).type == types.NONE else changed
        body.end.set_inputs([self.value(result)])
        signature = self.source.signature(name)
        if after:
            returned = replace(signature.returns[0], type=body.results[0].type)
            signature = replace(signature, returns=(returned,))
        return Method(signature, body)

    def pre_hook(self, hook: Block, arguments: Sequence[_Operand], end: Node) -> Sequence[_Operand]:
        packed = self.tuple(arguments, end)
        (changed,) = self.inline(hook, [self.source.root, packed], _Frame("", "hook"), end)
        type_ = self.value(changed).type
        if type_ == packed.type:
            return Builder(end).node("prim::TupleUnpack", [changed], type_.elements()).outputs
        return arguments if type_ == types.NONE else [changed]

    def tuple(self, operands: Sequence[_Operand], end: Node) -> Value:
        items = [self.value(operand) for operand in operands]
        type_ = types.tuple_of([item.type for item in items])
        return Builder(end).node("prim::TupleConstruct", items, [type_]).output

    def inline(
        self,
        template: Block,
        arguments: Sequence[_Operand],
        frame: _Frame,
        end: Node,
        scope: dict[Value, _Operand] | None = None,
    ) -> list[_Operand]:
        if frame.depth > MAX_DEPTH:
            raise ModelError(f"Calls and branches are nested over {MAX_DEPTH} deep at {frame.path}.")
        scope = {} if scope is None else scope
        scope.update(zip(template.parameters, arguments, strict=True))
        for index, node in enumerate(template):
            inputs = [self.operand(value, scope, end) for value in node.inputs]
            here = _Frame(frame.path, origins.of_node(frame.origin, index), frame.depth + 1)
            results = self.resolve(node, inputs, here, end)
            if results is None:
                results = self.emit(node, inputs, here, end, scope)
            scope.update(zip(node.outputs, results, strict=True))
        return [self.operand(value, scope, end) for value in template.results]

    def operand(self, value: Value, scope: dict[Value, _Operand], end: Node) -> _Operand:
        if not isinstance(value, Constant):
            return scope[value]
        if not any(True for _ in tensors_in(value.data)):
            return value
        # A trace can write to its constants. They are state until proved otherwise.
        if value not in self.lifted:
            path = self.lifted[value] = f"_literal_{len(self.lifted)}"
            self.state[path] = Slot(value.data, value.type)
        return Builder(end).state(self.lifted[value], value.type)

    def value(self, operand: _Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        raise _NeededAtRunTime(operand.container if isinstance(operand, _IndexedChild) else operand)

    def emit(
        self, node: Node, inputs: list[_Operand], frame: _Frame, end: Node, scope: dict[Value, _Operand]
    ) -> list[_Operand]:
        if node.kind == "prim::PythonOp":
            raise ModelError(
                f"The code of {frame.path or 'the model'} calls back into Python, so it cannot be saved. "
                "Script that function, or mark it with @torch.jit.unused."
            )
        clone = node.copy([self.value(operand) for operand in inputs])
        clone.path, clone.origin = frame.path, frame.origin
        if clone.kind == reader.CALL_MODULE:
            clone.kind = "prim::CallMethod"
        clone.move_before(end)
        for index, template in enumerate(node.blocks):
            block = clone.add_block(value.type for value in template.parameters)
            inner = replace(frame, origin=origins.of_block(frame.origin, index))
            results = self.inline(template, block.parameters, inner, block.end, scope)
            block.end.set_inputs([self.value(result) for result in results])
        return list(clone.outputs)

    def resolve(self, node: Node, inputs: list[_Operand], frame: _Frame, end: Node) -> list[_Operand] | None:
        """The results of a node that acts on modules, or None for any other."""
        if node.kind == "prim::fork":
            return [self.fork(node, inputs, frame, end)]
        if not inputs or isinstance(inputs[0], Value):
            return None
        receiver, rest = inputs[0], inputs[1:]
        if node.kind in (reader.CALL_MODULE, "prim::CallMethod"):
            return [self.call(receiver, node, rest, frame, end)]
        if isinstance(receiver, _IndexedChild):
            return None
        if node.kind == "prim::GetAttr":
            return [self.get(receiver, node.attrs["name"], node.output.type, end)]
        if node.kind == "prim::SetAttr":
            self.set(receiver, node.attrs["name"], self.value(rest[0]), end)
            return []
        if node.kind == "prim::ModuleContainerIndex":
            return [_IndexedChild(receiver, self.value(rest[0]))]
        return None

    def call(
        self,
        receiver: Member | _IndexedChild,
        node: Node,
        arguments: list[_Operand],
        frame: _Frame,
        end: Node,
    ) -> _Operand:
        if isinstance(receiver, _IndexedChild):
            return self.dispatch(receiver, node, arguments, frame, end)
        if receiver.module is None:
            raise _NeededAtRunTime(receiver)
        method = node.attrs["name"]
        is_public = not receiver.path and method in self.public
        callee = _Frame(receiver.path, method if is_public else frame.origin, frame.depth)
        return self.inline(self.source.body(receiver, method), [receiver, *arguments], callee, end)[0]

    def dispatch(
        self, indexed: _IndexedChild, node: Node, arguments: list[_Operand], frame: _Frame, end: Node
    ) -> Value:
        """Test the index against each child in turn; a lookup in the list of keys raises for a bad one."""
        children = self.source.children(indexed.container)
        if self.opaque & {child.home for child in children.values()}:
            raise _NeededAtRunTime(indexed.container)
        build = Builder(end)
        if indexed.index.type == types.STR:
            position = build.op("aten::index.list_str", list(children), indexed.index)
        else:
            lookup = [list(range(len(children))), indexed.index]
            position = build.node("aten::__getitem__", lookup, [types.INT]).output

        def among(options: list[tuple[int, Member]], build: Builder) -> Value:
            if len(options) == 1:
                inner = replace(frame, origin=origins.of_choice(frame.origin, options[0][0]))
                return self.value(self.call(options[0][1], node, arguments, inner, build.anchor))
            half = len(options) // 2
            below = build.op("aten::lt.int", position, options[half][0])
            result = build.choose(
                below, lambda b: among(options[:half], b), lambda b: among(options[half:], b)
            )
            result.type = node.output.type
            return result

        return among(list(enumerate(children.values())), build)

    def fork(self, node: Node, inputs: list[_Operand], frame: _Frame, end: Node) -> Value:
        """Run the task at once, which is one of its valid schedules, and wrap its result in a future."""
        task = self.source.read(node.attrs["Subgraph"])
        result = self.value(self.inline(task, inputs, frame, end)[0])
        subgraph = writer.identity_graph(node.output.type.getElementType())
        return Builder(end).node("prim::fork", [result], [node.output.type], Subgraph=subgraph).output

    def get(self, owner: Member, name: str, type_: Any, end: Node) -> _Operand:
        if types.is_object(type_):
            member = self.source.member(owner, name, type_)
            if member.home not in self.opaque:
                return member
        path = self.slot(owner, name, type_)
        return Builder(end).state(path, self.state[path].type)

    def set(self, owner: Member, name: str, value: Value, end: Node) -> None:
        if owner.module is None:
            raise _NeededAtRunTime(owner)
        declared = self.source.attribute_types(owner).get(name) or self.source.member(owner, name, None).type
        if types.is_object(declared):
            self.value(self.get(owner, name, declared, end))
        Builder(end).node(SET_STATE, [value], [], path=self.slot(owner, name, declared))

    def slot(self, owner: Member, name: str, type_: Any) -> str:
        path = join(owner.home, name)
        if path not in self.state:
            slot = self.source.slot(owner, name, type_)
            if any(tensor.is_mkldnn for tensor in tensors_in(slot.value)) and owner.home:
                # Only its owner's __getstate__ knows how to save an opaque tensor.
                raise _NeededAtRunTime(owner)
            self.state[path] = slot
        return path
