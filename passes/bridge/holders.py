"""Objects that save a prepack op's arguments, and run it when they are loaded or copied.

They are instances of a TorchScript class, as ``torch.jit.freeze`` strips a submodule of the methods
that save it. It makes an object a constant, and leaves its class whole.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from . import signatures
from .assembler import Slot

_C: Any = torch._C

_METHODS = (
    """def __init__(self, state: {state}) -> None:
        self.arguments = state
        self.packed = ops.{op}(*state)
    """,
    """def __getstate__(self) -> {state}:
        return self.arguments
    """,
    """def __setstate__(self, state: {state}) -> None:
        self.arguments = state
        self.packed = ops.{op}(*state)
    """,
)


def prepack(op: str, arguments: Sequence[Any]) -> Any:
    namespace, _, name = op.partition("::")
    return getattr(getattr(torch.ops, namespace), name)(*map(_own, arguments))


def packed_on_load(op: str, arguments: Sequence[Any]) -> Slot:
    """An object whose attribute ``packed`` is ``op(*arguments)``."""
    type_ = _holder_type(op)
    holder = _C._create_object_with_type(type_)
    holder._get_method("__setstate__")(tuple(map(_own, arguments)))
    return Slot(holder, type_, "packed")


def _own(argument: Any) -> Any:
    """A pack keeps the very bias that it is given, which may be the float model's parameter."""
    if not isinstance(argument, torch.Tensor):
        return argument
    return argument.detach().clone() if argument.dim() == 1 else argument.detach()


@functools.cache
def _holder_type(op: str) -> Any:
    signature = signatures.find(op)
    assert signature is not None
    state = f"Tuple[{', '.join(argument.type.annotation_str for argument in signature.arguments)}]"
    sources = [method.format(op=op.replace("::", "."), state=state) for method in _METHODS]
    methods = [_C._parse_source_def(source.strip() + "\n") for source in sources]
    trees = _C._jit_tree_views
    definition = trees.ClassDef(
        trees.Ident(methods[0].range(), "Packed"), [*map(trees.Stmt, methods)], [], []
    )
    # The compiler never returns unless every method has an entry here.
    defaults: dict[str, Any] = {method.name().name: {} for method in methods}
    resolve = {"ops": torch.ops}.get
    return _C._jit_script_class_compile("__torch__.quantized.Packed", definition, defaults, resolve)
