"""Gives a model the one ``forward`` that Triton's PyTorch back end can call.

forward(%ids, %mask, %scale = 2.0):        forward(%ids, %mask):
  ...                                        ...  # with %scale = 2.0
  return {"logits": %logits}                 return (%logits,)
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.jit import ScriptModule

from ..passes import flatten
from ..passes.errors import ModelError
from ..passes.ir import Block, Builder, Value, types
from ..passes.ir.data import Method
from ..passes.ir.signatures import Argument
from ..passes.program import manifest
from ..passes.program.structures import tuple_of
from .sources import is_generator


def with_flat_forward(
    model: ScriptModule, method: str, constants: Mapping[str, Any], result: Any
) -> ScriptModule:
    """It takes the arguments of ``method`` that are not ``constants``. ``result`` is one that it gave."""
    is_quantized = manifest.kind_of(model) is manifest.ModelKind.QUANTIZED
    program = flatten(model, [manifest.ATTRIBUTE] * is_quantized, opaque=["core"] * is_generator(model))
    signature, inner = program.methods[method].signature, program.methods[method].body
    names = [name for name in signature.positions if name not in constants]
    body = Block(types.TENSOR for _ in names)
    build, given = Builder(body.end), dict(zip(names, body.parameters, strict=True)) | dict(constants)
    arguments = [build.value(given[each.name], each.type) for each in signature.arguments]
    (returned,) = inner.copy_before(body.end, arguments)
    outputs = tuple_of(build, list(_tensors(build, returned, result)))
    body.end.set_inputs([outputs])
    inputs = tuple(Argument(name, types.TENSOR) for name in names)
    flat = replace(signature, arguments=inputs, returns=(Argument("", outputs.type),))
    program.methods = {"forward": Method(flat, body)}
    return program.to_module(share_weights=True)


def _tensors(build: Builder, value: Value, data: Any) -> Iterator[Value]:
    """The tensors in a value that holds the like of ``data``."""
    if data is None:
        return
    if value.type.kind() == "OptionalType":
        value = build.node("prim::unchecked_cast", [value], value.type.containedTypes()).output
    inner = value.type.containedTypes()
    if isinstance(data, Tensor):
        yield value
    elif isinstance(data, dict):
        for key, item in data.items():
            yield from _tensors(build, build.node("aten::__getitem__", [value, key], inner[1:]).output, item)
    elif isinstance(data, tuple | list):
        is_list = isinstance(data, list)
        kind, parts = ("prim::ListUnpack", inner * len(data)) if is_list else ("prim::TupleUnpack", inner)
        for part, item in zip(build.node(kind, [value], parts).outputs, data, strict=True):
            yield from _tensors(build, part, item)
    else:
        raise ModelError(
            f"An export for Triton gives only tensors, and this model gives a {type(data).__name__}."
        )
