"""Reads a compiled module's tree, methods and attributes, and never changes them."""

from dataclasses import dataclass
from typing import Any

import torch

from ..ir import reader, signatures, types
from ..ir.graph import Block
from ..ir.signatures import Signature
from .assembler import Slot, SlotRole, box

_C: Any = torch._C


@dataclass(frozen=True)
class Member:
    """A module or an instance of a TorchScript class, by its path from the root.

    ``home`` is the first path that leads to the same object, and ``module`` is None for an instance.
    """

    path: str
    home: str
    type: types.Type
    module: Any


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _children(module: Any) -> list[tuple[str, Any]]:
    return list(_C.ModuleDict(module).items())


class Source:
    def __init__(self, model: torch.jit.ScriptModule) -> None:
        self.members: dict[str, Member] = {}
        self._homes: dict[int, str] = {}
        self._bodies: dict[Any, Block] = {}
        self._add("", model._c)
        self.root = self.members[""]
        self.classes = {member.type.annotation_str for member in self.members.values()}

    def _add(self, path: str, module: Any) -> None:
        home = self._homes.setdefault(hash(module), path)
        self.members[path] = Member(path, home, module._type(), module)
        for name, child in _children(module):
            self._add(join(path, name), child)

    def modules(self) -> list[Member]:
        return [member for member in self.members.values() if member.module is not None]

    def module_classes(self) -> dict[str, str]:
        """The qualified class name of each module, without torch's mangling."""
        return {
            member.path: ".".join(
                part
                for part in member.type.annotation_str.split(".")[1:]
                if not part.startswith("___torch_mangle_")
            )
            for member in self.modules()
        }

    def method_names(self) -> list[str]:
        return [name for name in self.root.module._method_names() if not name.startswith("_")]

    def signature(self, method: str) -> Signature:
        return signatures.of_schema(self.root.module._get_method(method).schema, skip=1)

    def body(self, member: Member, method: str) -> Block:
        return self.read(member.module._get_method(method).graph)

    def hooks(self) -> tuple[list[Block], list[Block]]:
        """The root's hooks before and after ``forward``. Those of submodules are in their callers."""
        module = self.root.module
        before, after = module._get_forward_pre_hooks(), module._get_forward_hooks()
        return [self.read(h.graph) for h in before], [self.read(h.graph) for h in after]

    def read(self, graph: Any) -> Block:
        if graph not in self._bodies:
            self._bodies[graph] = reader.read_method(graph, self.classes)
        return self._bodies[graph]

    def children(self, member: Member) -> dict[str, Member]:
        return {name: self.members[join(member.path, name)] for name, _ in _children(member.module)}

    def member(self, owner: Member, name: str, type_: types.Type) -> Member:
        path = join(owner.path, name)
        return self.members.setdefault(path, Member(path, join(owner.home, name), type_, None))

    def attribute_types(self, owner: Member) -> dict[str, types.Type]:
        attributes = _C.ConcreteModuleType.from_jit_type(owner.type).get_attributes()
        return {name: attributes[name][0] for name in sorted(attributes)}

    def slot(self, owner: Member, name: str, type_: types.Type) -> Slot:
        """An attribute's present value. Tensors are shared with the model, not copied."""
        child = self.members.get(join(owner.path, name))
        if child is not None and child.module is not None:
            return Slot(child.module, child.type, SlotRole.MODULE)
        if owner.module is not None and not types.holds_objects(type_):
            role = SlotRole.ATTRIBUTE
            if _C.ParameterDict(owner.module).contains(name):
                role = SlotRole.PARAMETER
            elif _C.BufferDict(owner.module).contains(name):
                role = SlotRole.BUFFER
            return Slot(owner.module.getattr(name), type_, role)
        # Python cannot hold an instance whose class has no source, so a graph fetches it.
        graph = _C.Graph()
        value = graph.addInput().setType(self.root.type)
        path = ""
        for part in join(owner.path, name).split("."):
            path = join(path, part)
            get = graph.appendNode(graph.create("prim::GetAttr", [value], 1)).s_("name", part)
            value = get.output().setType(self.members[path].type if path in self.members else type_)
        if types.holds_objects(type_):
            return Slot(box(graph, value, self.root.module), type_, SlotRole.BOXED)
        graph.registerOutput(value)
        return Slot(_C._jit_interpret_graph(graph, (self.root.module,)), type_)
