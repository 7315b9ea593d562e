"""Operator schemas, as plain data."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .types import Type

_C: Any = torch._C

REQUIRED: Any = object()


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


def _cache_hits(search: Callable[[str], Signature | None]) -> Callable[[str], Signature | None]:
    """``search``, with a cache of what it finds. What is missing now may come with a library later."""
    found: dict[str, Signature] = {}

    @functools.wraps(search)
    def cached(key: str) -> Signature | None:
        if key not in found and (signature := search(key)) is not None:
            found[key] = signature
        return found.get(key)

    return cached


@_cache_hits
def by_text(text: str) -> Signature | None:
    """The signature that prints as ``text``, which is all that a torch node tells Python."""
    kind = text.partition("(")[0].partition(".")[0]
    if "::" not in kind:
        return None
    for schema in _C._jit_get_schemas_for_operator(kind):
        if str(schema) == text:
            return of_schema(schema)
    return None


@_cache_hits
def find(name: str) -> Signature | None:
    """The signature of ``namespace::op`` or ``namespace::op.overload``, if torch has one."""
    kind, _, overload = name.partition(".")
    for schema in _C._jit_get_schemas_for_operator(kind):
        if schema.overload_name == overload:
            return by_text(str(schema))
    return None
