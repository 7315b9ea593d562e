"""What one compiled module holds, for turning it back into an eager one."""

from torch.jit import ScriptModule

from . import types
from .assembler import Slot
from .source import Source


def class_name(module: ScriptModule) -> str:
    return Source(module).module_classes()[""]


def python_class(module: ScriptModule) -> type | None:
    """The class that the module was scripted from in this process."""
    cls: type | None = getattr(vars(module).get("_concrete_type"), "py_class", None)
    return cls


def children(module: ScriptModule) -> dict[str, ScriptModule]:
    """Unlike ``named_children``, this lists a shared child under each of its names."""
    return {name: child for name, child in module._modules.items() if isinstance(child, ScriptModule)}


def attributes(module: ScriptModule) -> dict[str, Slot]:
    """Parameters, buffers and plain data, in their order. Tensors are shared with the module."""
    source = Source(module)
    declared = source.attribute_types(source.root)
    tensors = [name for name, _ in (*module._parameters.items(), *module._buffers.items())]
    names = [name for name in dict.fromkeys([*tensors, *declared]) if types.is_data(declared[name])]
    return {name: source.slot(source.root, name, declared[name]) for name in names}
