"""Submodules that save a prepack op's arguments, and run it when they are loaded or copied."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from . import signatures
from .assembler import Slot

_C: Any = torch._C

_METHODS = """
def __getstate__(self):
    return ({saved}, self.training)

def __setstate__(self, state: Tuple[{annotations}, bool]) -> None:
    {saved}, self.training = state
    self.packed = ops.{op}({saved})
"""


def prepack(op: str, arguments: Sequence[Any]) -> Any:
    namespace, _, name = op.partition("::")
    return getattr(getattr(torch.ops, namespace), name)(*map(_own, arguments))


def packed_on_load(op: str, arguments: Sequence[Any]) -> Slot:
    """A module whose attribute ``packed`` is ``op(*arguments)``."""
    type_ = _holder_type(op)
    holder = _C._create_module_with_type(type_)
    holder._get_method("__setstate__")((*map(_own, arguments), False))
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
    builder = _C.ConcreteModuleTypeBuilder(type("Packed", (torch.nn.Module,), {"__module__": "quantized"}))
    builder.add_attribute("training", _C.BoolType.get(), False, False)
    builder.add_attribute("packed", signature.returns[0].type, False, False)
    for argument in signature.arguments:
        builder.add_attribute(argument.name, argument.type, False, False)
    concrete = builder.build()
    source = _METHODS.format(
        op=op.replace("::", "."),
        saved=", ".join(f"self.{argument.name}" for argument in signature.arguments),
        annotations=", ".join(argument.type.annotation_str for argument in signature.arguments),
    )
    _C._create_module_with_type(concrete.jit_type)._define(concrete, source, {"ops": torch.ops}.get)
    return concrete.jit_type
