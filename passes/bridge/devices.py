"""Finds and changes the devices that a compiled module's tensors lie on, and that its code names."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.jit import ScriptModule
from torch.utils._pytree import tree_leaves, tree_map_only

from ..ir import reader, types
from ..ir.data import tensors_in
from .source import Source

CPU = torch.device("cpu")


def accelerators_in(data: Any) -> list[torch.device]:
    """The devices that tensors in ``data`` lie on, or that it names, except the CPU and ``meta``."""
    found = [leaf.device if isinstance(leaf, torch.Tensor) else leaf for leaf in tree_leaves(data)]
    return [each for each in found if isinstance(each, torch.device) and each.type not in ("cpu", "meta")]


def moved(data: Any, device: torch.device) -> Any:
    """``data`` with its tensors on ``device``. Those on ``meta`` have no values to move."""
    return tree_map_only(torch.Tensor, lambda x: x if x.is_meta else x.to(device), data)


def accelerators_of(model: ScriptModule) -> list[torch.device]:
    """The accelerators that the model's attributes and constants lie on, or name."""
    source = Source(model)
    held = [value for *_, value in _attributes(source)]
    return accelerators_in([held, [_constants(graph) for graph in _graphs(source)]])


def is_on_cpu(model: ScriptModule) -> bool:
    source = Source(model)
    held = [value for *_, value in _attributes(source)]
    return not (accelerators_in(held) or any(_leaves_the_cpu(graph, source) for graph in _graphs(source)))


def name_only_the_cpu(model: ScriptModule) -> None:
    """Replace the devices that a model's code names, which loading does not. It must not have run yet."""
    source = Source(model)
    for graph in _graphs(source):
        if not _leaves_the_cpu(graph, source):
            continue
        # Python cannot reach the graph of a function that is called.
        reader.inline_functions(graph, source.classes)
        for call in graph.findAllNodes(reader.CALL_MODULE):
            reader.respell_call(graph, call, "prim::CallMethod")
        for node in graph.findAllNodes("prim::Constant"):
            if node.output().type() == types.DEVICE and node.s("value") != "meta":
                node.s_("value", "cpu")
        for node in _device_choices(graph):
            with graph.insert_point_guard(node):
                cpu = graph.insertConstant(CPU)
                new = graph.insert("aten::to", [node.input(), cpu]) if node.kind() == "aten::cuda" else cpu
            node.output().replaceAllUsesWith(new)
            node.destroy()
    for module, name, value in _attributes(source):
        if isinstance(value, torch.device) and accelerators_in(value):
            module.setattr(name, CPU)


def move(model: ScriptModule, device: torch.device) -> ScriptModule:
    """Like ``model.to``, but plain attributes go too. A tensor with several names stays one tensor."""
    held = list(_attributes(Source(model)))
    elsewhere = {id(x): x for x in tensors_in([value for *_, value in held]) if x.device != device}
    copies = {key: moved(x.detach(), device).requires_grad_(x.requires_grad) for key, x in elsewhere.items()}
    for module, name, value in held:
        if any(id(x) in copies for x in tensors_in(value)):
            module.setattr(name, tree_map_only(torch.Tensor, lambda x: copies.get(id(x), x), value))
    return model


def _may_have_a_device(type_: types.Type) -> bool:
    has_device = type_ == types.DEVICE or types.is_tensor(type_)
    return types.is_data(type_) and (has_device or any(map(_may_have_a_device, type_.containedTypes())))


def _attributes(source: Source) -> Iterator[tuple[Any, str, Any]]:
    for member in source.modules():
        for name, type_ in source.attribute_types(member).items():
            if _may_have_a_device(type_):
                yield member.module, name, source.slot(member, name, type_).value


def _graphs(source: Source) -> list[Any]:
    modules = {member.type.annotation_str: member.module for member in source.modules()}.values()
    return [module._get_method(name).graph for module in modules for name in module._method_names()]


def _constants(graph: Any) -> list[Any]:
    values = [node.output() for node in graph.findAllNodes("prim::Constant")]
    return [value.toIValue() for value in values if _may_have_a_device(value.type())]


def _leaves_the_cpu(graph: Any, source: Source) -> bool:
    if graph.findNode("prim::CallFunction") is not None:
        reader.inline_functions(graph := graph.copy(), source.classes)
    return bool(accelerators_in(_constants(graph)) or _device_choices(graph))


def _device_choices(graph: Any) -> list[Any]:
    """The nodes for ``x.cuda()``, and for a device that is made from a string other than the CPU's."""
    made = [n for n in graph.findAllNodes("aten::device") if n.inputsAt(0).toIValue() not in ("cpu", "meta")]
    return [*graph.findAllNodes("aten::cuda"), *made]
