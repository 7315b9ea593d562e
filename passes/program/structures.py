"""The nested arguments and results of Python code, in the forms that TorchScript can hold."""

import collections
import dataclasses
import zlib
from collections.abc import Iterator, Mapping, Sequence
from inspect import ismemberdescriptor
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..ir import Builder, Constant, Value, types

_PLAIN = (bool, int, float, str, type(None))


def is_named_tuple(data: Any) -> bool:
    return isinstance(data, tuple) and hasattr(data, "_fields")


def is_plain(data: Any) -> bool:
    return type(data) in _PLAIN


def as_result(data: Any, left_out: list[str], name: str = "the result") -> Any:
    """A result as TorchScript can hold it: tensors, in tuples, lists and flat dicts.

    The names of all other parts are appended to ``left_out``.
    """
    if isinstance(data, Tensor) or data is None:
        return data
    if isinstance(data, bool | int | float):
        return torch.tensor(data)
    if _fields_of(data) is not None:
        return dict(_named_tensors("", data, left_out))
    if isinstance(data, tuple | list):
        items = [as_result(item, left_out, f"item {index}") for index, item in enumerate(data)]
        if is_named_tuple(data):
            return type(data)(*items)
        is_list = isinstance(data, list) and all(isinstance(item, Tensor) for item in items)
        return items if is_list and items else tuple(items)
    left_out.append(f"{name} ({type(data).__name__})")
    return None


def _fields_of(data: Any, holders: tuple[int, ...] = ()) -> Mapping[Any, Any] | None:
    """The named parts of a mapping, of a dataclass, or of any other object that holds a tensor."""
    if isinstance(data, Mapping):
        return data
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        return {each.name: getattr(data, each.name) for each in dataclasses.fields(data)}
    return _attributes_of(data) if _holds_tensor(_attributes_of(data), set(holders)) else None


def _attributes_of(data: Any) -> dict[str, Any]:
    if isinstance(data, Tensor | nn.Module | type | ModuleType | FunctionType):
        return {}
    slots = [name for cls in type(data).__mro__ for name, x in vars(cls).items() if ismemberdescriptor(x)]
    own = {name: getattr(data, name) for name in slots if not name.startswith("__") and hasattr(data, name)}
    return own | getattr(data, "__dict__", {})


def _holds_tensor(data: Any, seen: set[int]) -> bool:
    if isinstance(data, Tensor):
        return True
    if id(data) in seen or is_plain(data):
        return False
    seen.add(id(data))
    if isinstance(data, tuple | list):
        return any(_holds_tensor(part, seen) for part in data)
    parts = data if isinstance(data, Mapping) else _attributes_of(data)
    return any(_holds_tensor(part, seen) for part in parts.values())


def _named_tensors(
    name: str, data: Any, left_out: list[str], holders: tuple[int, ...] = ()
) -> Iterator[tuple[str, Tensor]]:
    """A dict's values must have one type, so what is nested gets a name such as ``hidden_states.0``."""
    parts = dict(enumerate(data)) if isinstance(data, tuple | list) else _fields_of(data, holders)
    if parts is None:
        if isinstance(data, Tensor | bool | int | float):
            yield name, as_result(data, left_out)
        elif data is not None:
            left_out.append(f"{name} ({type(data).__name__})")
        return
    # Other attributes of an arbitrary object, such as a cache's dtype, are dropped without a warning.
    is_record = isinstance(data, tuple | list | Mapping) or dataclasses.is_dataclass(data)
    holders = (*holders, id(data))
    for key, part in parts.items():
        if id(part) not in holders:
            path = f"{name}.{key}" if name else str(key)
            yield from _named_tensors(path, part, left_out if is_record else [], holders)


def tuple_of(build: Builder, items: Sequence[Value], type_: types.Type = None) -> Value:
    type_ = type_ or types.tuple_of([item.type for item in items])
    return build.node("prim::TupleConstruct", items, [type_]).output


def packed(build: Builder, data: Any, tensors: Iterator[Value]) -> Value:
    """Build a result of ``as_result``, with these values in place of its tensors."""
    if isinstance(data, Tensor):
        return next(tensors)
    if data is None:
        return Constant(None)
    if isinstance(data, dict):
        entries = [part for key in data for part in (key, next(tensors))]
        return build.node("prim::DictConstruct", entries, [types.dict_of(types.STR, types.TENSOR)]).output
    items = [packed(build, item, tensors) for item in data]
    if isinstance(data, list):
        return build.value(items)
    if is_named_tuple(data) and all(isinstance(item, Tensor) for item in data):
        # Without annotations, each field is a tensor. Torch takes only one set of fields for each name.
        module = f"results.fields_{zlib.crc32(repr(data._fields).encode()):x}"
        bare = collections.namedtuple(type(data).__name__, data._fields, module=module)  # type: ignore[misc]
        return tuple_of(build, items, types.of_named_tuple(bare))
    return tuple_of(build, items)


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
