"""One method to trace, and the forms that its arguments and results may take."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import ismemberdescriptor
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..passes.errors import ModelError

Arguments = dict[str, Any]

_PLAIN = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class EntryPoint:
    """``function`` takes the module and arguments by name. The ``examples`` differ only in their tensors.

    ``defaults`` go into the traced method's signature. ``is_lenient`` is for a model that its user cannot
    edit: a branch that would be refused is guarded at run time, and the arguments' ranks are not checked.
    With ``traces_ints``, the module's ``int(size)`` stays a traced value.
    """

    function: Callable[[Any, Arguments], Any]
    examples: Sequence[Arguments]
    defaults: Arguments = field(default_factory=dict)
    is_lenient: bool = False
    traces_ints: bool = False


def eval_copy(module: nn.Module, shares_parameters: bool = True) -> nn.Module:
    """A copy in evaluation mode, so that each run starts from the same state."""
    attributes = [x for part in module.modules() for x in vars(part).values()]
    # Deepcopy refuses a tensor that autograd computed, such as the weight that weight norm leaves.
    shared = {id(x): x.detach() for x in attributes if isinstance(x, Tensor) and not x.is_leaf}
    shared |= {id(x): x for x in module.parameters() if shares_parameters}
    try:
        return copy.deepcopy(module, shared).eval()
    except Exception as error:
        raise ModelError(
            f"This {type(module).__name__} cannot be copied ({error}), so tracing might change it. Trace it "
            "with jitquant.trace(model, example) and pass the result."
        ) from error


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
