"""Builds a new ScriptModule from state and method bodies.

Weights become attributes rather than graph constants: torch never frees a compiled graph, so a
constant would outlive the module.
"""

import contextlib
import copy
import io
import re
import shutil
import tempfile
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .. import torchscript
from ..ir import reader, types
from ..ir.data import Method, identity, tensors_in
from ..ir.graph import Constant
from ..ir.outline import outline_branches
from ..ir.signatures import REQUIRED, Signature
from ..ir.writer import GraphWriter
from ..notices import quiet
from . import process, scratch_weights

_C: Any = torch._C

_MAX_INLINE_ELEMENTS = 1


class SlotRole(Enum):
    ATTRIBUTE = auto()
    PARAMETER = auto()
    BUFFER = auto()
    MODULE = auto()
    # A module or object that never changes, so copies may share it.
    PACKED = auto()
    # An object that Python cannot hold; see ``box``.
    BOXED = auto()


@dataclass(frozen=True)
class Slot:
    """An attribute of a module."""

    value: Any
    type: types.Type
    role: SlotRole = SlotRole.ATTRIBUTE

    @classmethod
    def of_module(cls, module: torch.jit.ScriptModule) -> "Slot":
        return cls(module._c, module._c._type(), SlotRole.MODULE)

    def as_module(self) -> torch.jit.ScriptModule:
        return wrap(self.value)


def wrap(module: Any) -> torch.jit.ScriptModule:
    """The Python wrapper of a raw C++ module."""
    wrapped: torch.jit.ScriptModule = torchscript.wrap_cpp_module(module)
    return wrapped


def is_raw_module(candidate: object) -> bool:
    return isinstance(candidate, _C.ScriptModule)


def rebind(model: torch.jit.ScriptModule, new: torch.jit.ScriptModule) -> None:
    """Make the Python object ``model`` stand for ``new``."""
    inner = model.__dict__.get("_actual_script_module")
    if inner is not None:
        rebind(inner, new)
        # A traced module forwards to its inner module, but caches the methods that it was asked for.
        for name, value in list(model.__dict__.items()):
            if isinstance(value, _C.ScriptMethod):
                del model.__dict__[name]
    else:
        model.__dict__.clear()
        model.__dict__.update(new.__dict__)
        model.__dict__["_modules"] = torchscript.OrderedModuleDict(new._c, dict(new._modules.items()))


def reload(model: torch.jit.ScriptModule) -> torch.jit.ScriptModule:
    """What a user would get from saving and loading the model."""
    with saved(model, None) as archive:
        return torchscript.load(archive)


@contextlib.contextmanager
def saved(
    model: torch.jit.ScriptModule, max_bytes: int | None, extra_files: Mapping[str, bytes] | None = None
) -> Iterator[Path | io.BytesIO]:
    """The model's archive, for a while. This does not keep the model alive.

    In memory, torch holds three copies of the archive at once. A file avoids those, but torch aborts
    the process if it cannot finish writing one, so a file is used only if there is room for it.
    """
    if max_bytes is None or not _has_scratch_room(max_bytes):
        with quiet():
            content = model.save_to_buffer(_extra_files=extra_files or {})
        del model
        yield io.BytesIO(content)
        return
    with tempfile.TemporaryDirectory(prefix="jitquant-") as folder:
        archive = Path(folder, "model.pt")
        with quiet():
            model.save(archive, _extra_files=extra_files or {})
        del model
        # Saving has unpacked each weight.
        (process.release_garbage if scratch_weights.is_large(max_bytes) else process.release_heap)()
        yield archive


def _has_scratch_room(size: int) -> bool:
    try:
        with tempfile.TemporaryFile() as file:
            # This fails if the size is over the limit on files, and takes no space.
            file.truncate(size)
        return shutil.disk_usage(tempfile.gettempdir()).free > size
    except OSError:
        return False


def private_state(state: Mapping[str, Slot]) -> dict[str, Slot]:
    """A deep copy in which attributes that shared memory still do."""
    memo: dict[Any, Any] = {}
    detached = {id(t): t.detach() for slot in state.values() for t in tensors_in(slot.value)}
    for slot in state.values():
        for tensor in tensors_in(slot.value):
            clone = copy.deepcopy(detached[id(tensor)], memo)
            memo[id(tensor)] = clone.requires_grad_(tensor.requires_grad and tensor.is_leaf)
    # Modules get no memo, so that two slots that hold one prototype become two modules.
    return {
        path: slot
        if slot.role is SlotRole.PACKED
        else replace(slot, value=copy.deepcopy(slot.value, None if slot.role is SlotRole.MODULE else memo))
        for path, slot in state.items()
    }


def box(graph: Any, value: Any, argument: Any) -> Any:
    """A module whose attribute ``value`` holds what ``graph`` computes from ``argument``."""
    holder = _instantiate("Box", {"value": Slot(None, value.type(), SlotRole.BOXED)}, {}, "")
    target = graph.addInput().setType(holder._type())
    graph.appendNode(graph.create("prim::SetAttr", [target, value], 0)).s_("name", "value")
    _C._jit_interpret_graph(graph, (argument, holder))
    return holder


def _unbox(holder: Any, module: Any, name: str, type_: types.Type) -> None:
    graph = _C.Graph()
    source, target = (graph.addInput().setType(m._type()) for m in (holder, module))
    get = graph.appendNode(graph.create("prim::GetAttr", [source], 1)).s_("name", "value")
    value = get.output().setType(type_)
    graph.appendNode(graph.create("prim::SetAttr", [target, value], 0)).s_("name", name)
    _C._jit_interpret_graph(graph, (holder, module))


def assemble(
    name: str, state: Mapping[str, Slot], methods: Mapping[str, Method], share_weights: bool
) -> torch.jit.ScriptModule:
    """A module that owns a copy of ``state``. With ``share_weights`` its constants are not copied."""
    slots = private_state(state)
    stored = _store_constants(methods, slots, share_weights)
    attribute_types: dict[str, types.Type] = {}
    module = _instantiate(name, slots, attribute_types, "")
    for method_name, method in outline_branches(methods).items():
        graph = _declare(module, method_name, method.signature)
        writer = GraphWriter(graph, lambda c: stored.get(_key(c)), attribute_types.__getitem__)
        writer.write(method.body)
        graph.lint()
    # A class's methods are freed with the archive that they came from, so the module needs its own.
    return reload(wrap(module)) if _uses_classes(slots, methods) else wrap(module)


def _uses_classes(slots: Mapping[str, Slot], methods: Mapping[str, Method]) -> bool:
    bodies = [method.body for method in methods.values()]
    return (
        any(slot.role is SlotRole.BOXED for slot in slots.values())
        or any(types.holds_objects(value.type) for body in bodies for value in body.parameters)
        or any(
            node.kind in ("prim::CreateObject", "prim::Constant") for body in bodies for node in body.walk()
        )
    )


def _fits_in_graph(data: Any) -> bool:
    if isinstance(data, torch.Tensor):
        return data.numel() <= _MAX_INLINE_ELEMENTS and not data.is_quantized
    if isinstance(data, list):
        return {type(item) for item in data} in (set(), {int}, {float}, {bool})
    return not isinstance(data, tuple | dict | torch.ScriptObject)


def _store_constants(
    methods: Mapping[str, Method], slots: dict[str, Slot], share: bool
) -> dict[Hashable, str]:
    """Give each constant that cannot be inline in the graph an attribute, named after its first use."""
    stored: dict[Hashable, str] = {}
    for method in methods.values():
        for node in (*method.body.walk(), method.body.end):
            for user in (node, *(block.end for block in node.blocks)):
                for index, value in enumerate(user.inputs):
                    if not isinstance(value, Constant):
                        continue
                    is_inline = _fits_in_graph(value.data) and not reader.would_be_number(user, index)
                    if not is_inline and _key(value) not in stored:
                        arguments = user.signature.arguments if user.signature else ()
                        role = arguments[index].name if index < len(arguments) else "constant"
                        # Callers search the graph's text for "prepack", to see that none is left.
                        role = role.replace("prepack", "packed")
                        stem = re.sub(r"\W", "_", f"_{user.path}_{role}", flags=re.ASCII).lower()
                        name = _unused_name("_" + stem.lstrip("_"), slots, len(stored))
                        stored[_key(value)] = name
                        slots[name] = Slot(_detached(value.data, share), value.type)
    return stored


def _key(value: Constant) -> Hashable:
    return value.type.annotation_str, identity(value.data)


def _unused_name(name: str, slots: Mapping[str, Slot], number: int) -> str:
    return f"{name}_{number}" if name in slots or name in vars(torch.nn.Module()) else name


def _detached(data: Any, share: bool) -> Any:
    return tree_map_only(torch.Tensor, lambda x: x.detach() if share else x.detach().clone(), data)


def _instantiate(
    name: str, slots: Mapping[str, Slot], attribute_types: dict[str, types.Type], prefix: str
) -> Any:
    """A module with no methods. Dotted paths become submodules."""
    own = {"training": Slot(False, types.BOOL)}
    nested: dict[str, dict[str, Slot]] = {}
    for path, slot in slots.items():
        head, dot, rest = path.partition(".")
        if dot:
            nested.setdefault(head, {})[rest] = slot
        else:
            own[head] = slot
    for head, inner in nested.items():
        child = _instantiate("Scope", inner, attribute_types, f"{prefix}{head}.")
        own[head] = Slot(child, child._type(), SlotRole.MODULE)

    builder = _C.ConcreteModuleTypeBuilder(type(name, (torch.nn.Module,), {"__module__": "quantized"}))
    for key, slot in own.items():
        attribute_types[prefix + key] = slot.type
        if slot.role is not SlotRole.BOXED and is_raw_module(slot.value):
            builder.add_module(key, _C.ConcreteModuleType.from_jit_type(slot.type))
        else:
            builder.add_attribute(
                key, slot.type, slot.role is SlotRole.PARAMETER, slot.role is SlotRole.BUFFER
            )
    module = _C._create_module_with_type(builder.build().jit_type)
    for key, slot in own.items():
        if slot.role is not SlotRole.BOXED:
            module.setattr(key, slot.value)
        elif slot.value is not None:
            _unbox(slot.value, module, key, slot.type)
    return module


def _declare(module: Any, name: str, signature: Signature) -> Any:
    """Add a method with this signature, and return its empty graph.

    Only the compiler can make a method, so this compiles a stub. Its types are named through
    placeholder classes, which works for named tuples and classes that have no Python source.
    """
    arguments = signature.arguments
    wanted = [argument.type for argument in (*arguments, *signature.returns)]
    placeholders = {f"T{index}": type(f"T{index}", (), {}) for index in range(len(wanted))}
    parameters = [f"{argument.name}: T{index}" for index, argument in enumerate(arguments)]
    if any(argument.keyword_only for argument in arguments):
        parameters.insert([argument.keyword_only for argument in arguments].index(True), "*")
    text = f"def {name}({', '.join(['self', *parameters])}) -> T{len(arguments)}:\n  raise Error()\n"
    defaults = {a.name: a.default for a in arguments if a.default is not REQUIRED}
    registry = torchscript.script_classes
    registry.update(zip(placeholders.values(), wanted, strict=True))
    try:
        _C.ConcreteModuleType.from_jit_type(module._type())._create_methods_and_properties(
            [], [], [_C._parse_source_def(text)], [{**placeholders, "Error": Exception}.get], [defaults]
        )
    finally:
        for placeholder in placeholders.values():
            del registry[placeholder]
    graph = module._get_method(name).graph
    graph.eraseOutput(0)
    for node in reversed(list(graph.nodes())):
        node.destroy()
    return graph
