"""What one compiled module holds and does, for running it or turning it back into an eager one."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.jit import ScriptModule

from ..ir import reader, signatures, types
from .assembler import Slot
from .source import Source


def class_name(module: ScriptModule) -> str:
    return Source(module).module_classes()[""]


def raw(module: ScriptModule) -> Any:
    """The C++ module behind the Python one."""
    return module._c


def method_names(module: ScriptModule) -> list[str]:
    return list(module._c._method_names())


def signature(module: ScriptModule, method: str) -> signatures.Signature:
    return signatures.of_schema(module._c._get_method(method).schema, skip=1)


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


class Needs(NamedTuple):
    """What a module needs of its caller, to give the right results.

    It needs ``gradients`` if it calls ``torch.autograd.grad`` or ``backward``. A trace that was saved
    holds numbers as tensors, and needs torch's ``optimizer`` to make them promote as numbers again.
    """

    gradients: bool = False
    optimizer: bool = False


def needs(module: ScriptModule, is_flat: bool) -> Needs:
    """What the module's methods need. One that ``is_flat`` calls only submodules that need nothing."""
    methods = [module._c._get_method(name) for name in module._c._method_names()]
    graphs = [method.graph if is_flat else method.inlined_graph for method in methods]

    def nodes(*kinds: str) -> list[Any]:
        return [node for graph in graphs for kind in kinds for node in graph.findAllNodes(kind)]

    operands = [node.inputsAt(1) for node in nodes(*reader.ARITHMETIC) if node.inputsSize() > 1]
    literals = [operand.toIValue() for operand in operands if types.is_tensor(operand.type())]
    return Needs(
        gradients=bool(nodes("aten::grad", "aten::backward")),
        optimizer=any(isinstance(data, Tensor) and data.dim() == 0 for data in literals),
    )
