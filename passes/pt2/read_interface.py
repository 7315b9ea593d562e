"""Gives an exported program's flat graph the arguments and the result of the module that it came from.

graph(%ids, %extra_mask, %scale):    forward(%ids, %extra, %scale=2.0):
  ...                                  %extra_mask = %extra["mask"]
  return (%logits,)                    raise unless %scale == 2.0
                                       ...
                                       return {"logits": %logits}
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_unflatten

from ..errors import ModelError
from ..ir import Block, Builder, Constant, Value, types
from ..ir.data import tensors_in
from ..ir.signatures import Argument
from ..notices import notify
from ..program.structures import as_result, is_named_tuple, is_plain, packed


class Leaf(NamedTuple):
    """An input of the flat graph. ``path`` is its Python expression, such as ``extra['mask']``."""

    path: str
    example: Any
    operand: Any


def nested_arguments(module: Any, flat: Sequence[Any]) -> list[Any]:
    """The value of each of the module's parameters, from those of its graph's inputs."""
    args, kwargs = tree_unflatten(flat, module._in_spec)
    return [*args, *kwargs.values()]


def nested_result(module: Any, flat: Sequence[Any], left_out: list[str]) -> Any:
    """The module's result as TorchScript can hold it, from the outputs of its graph."""
    return as_result(tree_unflatten(flat, module._out_spec), left_out)


def examples_of(module: fx.GraphModule) -> list[Any]:
    """A fake tensor, a symbolic integer or a constant for each input of the graph."""
    return [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]


def read_arguments(
    module: fx.GraphModule, names: list[str]
) -> tuple[tuple[Argument, ...], Block, list[Leaf]]:
    """The method's parameters, and a body that takes them apart and tests all but their sizes."""
    if odd := [name for name in names if not (name.isascii() and name.isidentifier())]:
        raise ModelError(f"The exported program has an argument {odd[0]!r}, which TorchScript cannot name.")
    examples = nested_arguments(module, examples_of(module))
    arguments = [Argument(name, _type_of(name, data)) for name, data in zip(names, examples, strict=True)]
    # A constant can have no other value, so callers may leave it out.
    for index in reversed(range(len(examples))):
        if not is_plain(examples[index]):
            break
        arguments[index] = replace(arguments[index], default=examples[index])
    body = Block(argument.type for argument in arguments)
    given = zip(names, examples, body.parameters, strict=True)
    return tuple(arguments), body, [leaf for each in given for leaf in _leaves(Builder(body.end), *each)]


def _type_of(name: str, data: Any) -> types.Type:
    if isinstance(data, Tensor) or is_plain(data):
        return types.of_data(data)
    if isinstance(data, torch.SymInt):
        return types.INT
    if isinstance(data, tuple):
        return types.tuple_of([_type_of(name, item) for item in data])
    if isinstance(data, list):
        return types.list_of(_common_type(name, data, types.TENSOR))
    if isinstance(data, dict):
        keys, items = _common_type(name, list(data), types.STR), list(data.values())
        return types.dict_of(keys, _common_type(name, items, types.TENSOR))
    raise ModelError(
        f"The exported program takes a {type(data).__name__} in {name}, which TorchScript cannot hold. "
        "Export a module that takes tensors, numbers and strings, in tuples, lists and dicts."
    )


def _common_type(name: str, items: list[Any], if_empty: types.Type) -> types.Type:
    found = [_type_of(name, item) for item in items] or [if_empty]
    if any(type_ != found[0] for type_ in found):
        raise ModelError(
            f"The exported program takes a list or a dict with items of several types in {name}, which "
            "TorchScript cannot hold. Export a module that takes them as a tuple, or as separate arguments."
        )
    return found[0]


def _leaves(build: Builder, path: str, data: Any, value: Value) -> Iterator[Leaf]:
    def require_equal(actual: Value, wanted: Any, what: str) -> None:
        differs = build.op(f"aten::ne.{type(wanted).__name__}", actual, wanted)
        message = f"This model was exported with {what} in {path}, and takes nothing else there."
        build.inline(_refuse_if, differs, message)

    if isinstance(data, list | dict):
        what = f"the keys {list(data)}" if isinstance(data, dict) else f"{len(data)} item(s)"
        require_equal(build.node("aten::len", [value], [types.INT]).output, len(data), what)
    if isinstance(data, tuple | list):
        kind = "prim::TupleUnpack" if isinstance(data, tuple) else "prim::ListUnpack"
        parts = build.node(kind, [value], [_type_of(path, item) for item in data]).outputs if data else []
        for index, (item, part) in enumerate(zip(data, parts, strict=True)):
            step = f".{data._fields[index]}" if is_named_tuple(data) else f"[{index}]"  # type: ignore[union-attr]
            yield from _leaves(build, path + step, item, part)
    elif isinstance(data, dict):
        for key, item in data.items():
            part = build.node("aten::__getitem__", [value, key], [_type_of(path, item)]).output
            yield from _leaves(build, f"{path}[{key!r}]", item, part)
    elif is_plain(data):
        if data is not None:
            require_equal(value, data, repr(data))
        yield Leaf(path, data, data)
    else:
        if isinstance(data, Tensor):
            what = f"a {data.dim()}-d tensor of {str(data.dtype).removeprefix('torch.')}"
            require_equal(build.op("aten::dim", value), data.dim(), what)
            require_equal(build.op("prim::dtype", value), _code_of(data.dtype, path), what)
        yield Leaf(path, data, value)


def _refuse_if(differs: bool, message: str) -> None:
    # Passes learn a tensor's rank from a test of this form.
    if differs:
        raise ValueError(message)


def _code_of(dtype: torch.dtype, path: str) -> int:
    try:
        return types.dtype_code(dtype)
    except KeyError:
        raise ModelError(
            f"The exported program takes {dtype} in {path}, which jitquant cannot hold."
        ) from None


def read_result(build: Builder, module: fx.GraphModule, outputs: Sequence[Any]) -> Value:
    """The graph's outputs in the structure that a trace of the module would give them."""
    stand_ins = [torch.empty(0) if isinstance(output, Value) else output for output in outputs]
    values = {id(stand_in): output for stand_in, output in zip(stand_ins, outputs, strict=True)}
    left_out: list[str] = []
    result = nested_result(module, stand_ins, left_out)
    if left_out:
        notify(f"The result holds only tensors, so it leaves out {', '.join(left_out)}.")
    tensors = [_as_tensor(build, values.get(id(x)) or Constant(x)) for x in tensors_in(result)]
    if not tensors:
        raise ModelError("The exported program returns no tensor, so there is nothing to quantize.")
    return packed(build, result, iter(tensors))


def _as_tensor(build: Builder, value: Value) -> Value:
    if isinstance(value, Constant) and value.is_tensor:
        return build.op("aten::clone", value)
    return value if value.is_tensor else build.op(f"aten::tensor.{value.type}", value)
