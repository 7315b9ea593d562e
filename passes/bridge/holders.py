"""Objects that save a prepack op's arguments, and run it when they are loaded or copied.

They are instances of a TorchScript class, as freezing strips a submodule of the methods
that save it. It makes an object a constant, and leaves its class whole.
"""

import builtins
import functools
import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch._jit_internal import createResolutionCallbackFromEnv

from ..ir import signatures
from ..torchscript import get_jit_def
from .assembler import Slot, SlotRole

_C: Any = torch._C

_PACK = """def {name}(self, state: {state}) -> None:
        {keep}
        self.packed = ops.{op}(*state)
"""
_SAVE = """def __getstate__(self) -> {state}:
        return {arguments}
"""


def prepack(op: str, arguments: Sequence[Any]) -> Any:
    namespace, _, name = op.partition("::")
    return getattr(getattr(torch.ops, namespace), name)(*map(_own, arguments))


def packed_on_load(op: str, arguments: Sequence[Any], unpack: str | None = None) -> Slot:
    """An object whose attribute ``packed`` is ``op(*arguments)``.

    It keeps the arguments in order to save them, unless it has an op to ``unpack`` them with.
    """
    return _restored(_holder_type(op, unpack), arguments)


def instance_of(cls: type, state: Sequence[Any]) -> Slot:
    """An object of a Python class that TorchScript can compile, whose ``__init__`` takes what its
    ``__getstate__`` gives."""
    return _restored(_type_of(cls), state)


def state_of(holder: Slot) -> tuple[Any, ...]:
    """What the object would save."""
    return tuple(holder.value._get_method("__getstate__")())


def _restored(type_: Any, state: Sequence[Any]) -> Slot:
    holder = _C._create_object_with_type(type_)
    holder._get_method("__setstate__")(tuple(map(_own, state)))
    return Slot(holder, type_, SlotRole.PACKED)


def _own(argument: Any) -> Any:
    """The argument, copied if it may be a bias, which a pack would otherwise share with the float model."""
    if not isinstance(argument, torch.Tensor):
        return argument
    return argument.detach().clone() if argument.dim() == 1 else argument.detach()


@functools.cache
def _holder_type(op: str, unpack: str | None) -> Any:
    signature = signatures.find(op)
    assert signature is not None
    state = f"Tuple[{', '.join(argument.type.annotation_str for argument in signature.arguments)}]"
    keep, arguments = "self.arguments = state", "self.arguments"
    if unpack is not None:
        keep, arguments = "pass", f"ops.{unpack.replace('::', '.')}(self.packed)"
        if len(signature.arguments) == 1:
            arguments = f"({arguments},)"
    pack = functools.partial(_PACK.format, state=state, keep=keep, op=op.replace("::", "."))
    sources = [
        pack(name="__init__"),
        _SAVE.format(state=state, arguments=arguments),
        pack(name="__setstate__"),
    ]
    methods = [_C._parse_source_def(source.strip() + "\n") for source in sources]
    return _compile_class("Packed", methods, {"ops": torch.ops}.get)


@functools.cache
def _type_of(cls: Any) -> Any:
    # Only __init__ may declare attributes, so it comes first.
    functions = {"__init__": cls.__init__, "__setstate__": cls.__init__}
    functions |= {name: member for name, member in vars(cls).items() if inspect.isfunction(member)}
    methods = [get_jit_def(function, name, cls.__name__) for name, function in functions.items()]
    scope: Any = SimpleNamespace(**vars(builtins) | cls.__init__.__globals__)
    return _compile_class(cls.__name__, methods, createResolutionCallbackFromEnv(scope))


def _compile_class(name: str, methods: list[Any], resolve: Callable[[str], Any]) -> Any:
    trees = _C._jit_tree_views
    definition = trees.ClassDef(trees.Ident(methods[0].range(), name), [*map(trees.Stmt, methods)], [], [])
    # The compiler never returns unless every method has an entry here.
    defaults: dict[str, Any] = {method.name().name: {} for method in methods}
    return _C._jit_script_class_compile(f"__torch__.quantized.{name}", definition, defaults, resolve)
