"""Operator schemas, as plain data."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from .types import Type

_C: Any = torch._C

REQUIRED: Any = object()
# Only hits are cached, as a library that is loaded later may define an op that is missing now.
_FOUND: dict[str, "Signature"] = {}


@dataclass(frozen=True)
class Argument:
    name: str
    type: Type
    default: Any = REQUIRED
    keyword_only: bool = False
    aliased: bool = False
    written: bool = False


@dataclass(frozen=True, eq=False)
class Signature:
    """One overload of an operator, or a method without its ``self``."""

    kind: str
    overload: str
    arguments: tuple[Argument, ...]
    returns: tuple[Argument, ...]

    @functools.cached_property
    def positions(self) -> dict[str, int]:
        return {argument.name: index for index, argument in enumerate(self.arguments)}

    @functools.cached_property
    def writes(self) -> tuple[int, ...]:
        return tuple(index for index, argument in enumerate(self.arguments) if argument.written)

    @functools.cached_property
    def returns_alias(self) -> bool:
        return any(result.aliased for result in self.returns)


def _argument(source: Any) -> Argument:
    alias = source.alias_info
    default = source.default_value if source.has_default_value() else REQUIRED
    written = alias is not None and alias.is_write
    return Argument(source.name, source.type, default, source.kwarg_only, alias is not None, written)


def of_schema(schema: Any, skip: int = 0) -> Signature:
    arguments = tuple(map(_argument, schema.arguments[skip:]))
    return Signature(schema.name, schema.overload_name, arguments, tuple(map(_argument, schema.returns)))


def find(key: str) -> Signature | None:
    """The signature of ``namespace::op`` or ``namespace::op.overload``, if torch has one.

    The key may also be a schema's whole text, which is all that a torch node tells Python.
    """
    kind, _, overload = key.partition("(")[0].partition(".")
    if key not in _FOUND and "::" in kind:
        for schema in _C._jit_get_schemas_for_operator(kind):
            if schema.overload_name == overload and ("(" not in key or str(schema) == key):
                _FOUND[key] = _FOUND.setdefault(str(schema), of_schema(schema))
                break
    return _FOUND.get(key)
