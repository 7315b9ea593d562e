"""Finds small DAGs of ops. A pattern is written forwards, as the computation that it stands for::

    x = operand("x")
    total = (x + operand("residual")).named("total")
    norm = op("aten::layer_norm", total, ...)

The last op is the root. A pattern or a name that is used twice stands for one value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..reasons import NO_REASON, Reason
from .graph import Constant, Node, Value, constant
from .printer import show_data
from .signatures import REQUIRED

__all__ = ["Pattern", "either", "known", "op", "operand"]

_COMMUTATIVE = ("aten::add", "aten::mul")
# Models write sqrt(2 / pi) with more or fewer digits, and float32 cannot tell those apart.
_TOLERANCE = 1e-7


@dataclass(frozen=True)
class Found:
    """One place where a pattern holds: its ``nodes``, the root first, and its values by name."""

    nodes: tuple[Node, ...] = ()
    values: Mapping[str | Pattern, Value] = field(default_factory=dict)

    @property
    def root(self) -> Node:
        return self.nodes[0]

    def __getitem__(self, name: str) -> Value:
        return self.values[name]

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def const(self, name: str) -> Any:
        return constant(self[name])

    def open_nodes(self) -> list[Node]:
        """The ops that a ``reader`` matched, whose other inputs may be anything."""
        stated = {value.node for key, value in self.values.items() if isinstance(key, _Op)}
        return [node for node in self.nodes if node not in stated]

    def _with(self, key: str | Pattern, value: Value) -> Found:
        return Found(self.nodes, {**self.values, key: value})


@dataclass
class Miss:
    """Why a pattern does not hold, from the attempt that found the most ``ops``."""

    reason: Reason = NO_REASON
    ops: int = -1

    def _note(self, found: Found, text: str, node: Node | None = None, after: str = "") -> None:
        """The reason is ``text``, then the node's name if there is one, and then ``after``."""
        if len(found.nodes) > self.ops:
            subject = NO_REASON if node is None else Reason("{op}", op=_label(node))
            self.reason, self.ops = subject.within(text, after), len(found.nodes)


class Pattern:
    """Stands for a value. ``+``, ``*``, ``/`` and ``@`` make patterns of those ops on tensors."""

    def named(self, name: str) -> Pattern:
        """This pattern, with its value kept under ``name``."""
        return _Named(self, name)

    def where(self, holds: Callable[[Value], bool], otherwise: str) -> Pattern:
        """This pattern, for values of which a condition ``holds``. ``otherwise`` is the reason for a miss."""
        return _Conditional(self, holds, otherwise)

    def find(self, root: Node, miss: Miss | None = None) -> Iterator[Found]:
        """Each way in which the pattern ends in ``root``. If there is none, ``miss`` is told why."""
        if root.outputs:
            yield from self._match(root.outputs[0], Found(), miss or Miss())

    def first(self, value: Value) -> Found | None:
        """The first way in which the pattern gives ``value``, if there is one."""
        return next(self._match(value, Found(), Miss()), None)

    def root_kinds(self) -> frozenset[str]:
        """The kinds of op that the pattern can end in."""
        return frozenset()

    def fewest_ops(self) -> frozenset[Pattern]:
        """The ops of its shortest spelling."""
        return frozenset()

    def names(self) -> frozenset[str]:
        """The names that every spelling gives a value."""
        return frozenset()

    def _match(self, value: Value, found: Found, miss: Miss) -> Iterator[Found]:
        yield found

    def __add__(self, other: Any) -> Pattern:
        return op(("aten::add.Tensor", "aten::add.Scalar"), self, other)

    def __mul__(self, other: Any) -> Pattern:
        return op(("aten::mul.Tensor", "aten::mul.Scalar"), self, other)

    def __truediv__(self, other: Any) -> Pattern:
        return op(("aten::div.Tensor", "aten::div.Scalar"), self, other)

    def __matmul__(self, other: Any) -> Pattern:
        return op(("aten::matmul", "aten::bmm"), self, other)

    __radd__, __rmul__ = __add__, __mul__


def operand(name: str) -> Pattern:
    """Any value."""
    return Pattern().named(name)


def known(name: str) -> Pattern:
    """Any constant."""
    return operand(name).where(lambda value: isinstance(value, Constant), f"its {name} is not a constant")


def either(*choices: Any) -> Pattern:
    """Any one of several spellings, which are tried in order."""
    return _Either(tuple(map(_as_pattern, choices)))


def op(kinds: str | Iterable[str], /, *args: Any, **kwargs: Any) -> Pattern:
    """The first result of an op ``namespace::op`` or ``namespace::op.overload``, or of one of several.

    Plain data stands for an equal constant. An argument that is left out must have its default, unless
    the last of ``args`` is ``...``. The operands of a sum or a product may come in either order.
    """
    is_open = bool(args) and args[-1] is ...
    positional = tuple(map(_as_pattern, args[:-1] if is_open else args))
    named = {name: _as_pattern(argument) for name, argument in kwargs.items()}
    return _Op((kinds,) if isinstance(kinds, str) else tuple(kinds), positional, named, is_open)


def reader(of: Pattern, accepts: Callable[[Node], bool]) -> Pattern:
    """The first result of any op that ``accepts`` takes, and that has ``of`` once among its inputs."""
    return _Reader(of, accepts)


def _as_pattern(argument: Any) -> Pattern:
    return argument if isinstance(argument, Pattern) else _Literal(argument)


@dataclass(eq=False)
class _Literal(Pattern):
    data: Any

    def _match(self, value: Value, found: Found, miss: Miss) -> Iterator[Found]:
        if isinstance(value, Constant) and _is_equal(value.data, Constant(self.data).data):
            yield found
        else:
            actual = show_data(value.data) if isinstance(value, Constant) else "a computed value"
            miss._note(found, "", found.nodes[-1], f" has {actual} in place of {self.data!r}")


@dataclass(eq=False)
class _Wrapper(Pattern):
    inner: Pattern

    def root_kinds(self) -> frozenset[str]:
        return self.inner.root_kinds()

    def fewest_ops(self) -> frozenset[Pattern]:
        return self.inner.fewest_ops()

    def names(self) -> frozenset[str]:
        return self.inner.names()


@dataclass(eq=False)
class _Named(_Wrapper):
    name: str

    def names(self) -> frozenset[str]:
        return self.inner.names() | {self.name}

    def _match(self, value: Value, found: Found, miss: Miss) -> Iterator[Found]:
        if is_same(found.values.get(self.name, value), value):
            yield from self.inner._match(value, found._with(self.name, value), miss)
        else:
            miss._note(found, f"it has two different values for {self.name}")


@dataclass(eq=False)
class _Conditional(_Wrapper):
    holds: Callable[[Value], bool]
    otherwise: str

    def _match(self, value: Value, found: Found, miss: Miss) -> Iterator[Found]:
        for further in self.inner._match(value, found, miss):
            if self.holds(value):
                yield further
            else:
                miss._note(further, self.otherwise)


@dataclass(eq=False)
class _Either(Pattern):
    choices: tuple[Pattern, ...]

    def root_kinds(self) -> frozenset[str]:
        return frozenset(kind for choice in self.choices for kind in choice.root_kinds())

    def fewest_ops(self) -> frozenset[Pattern]:
        return min((choice.fewest_ops() for choice in self.choices), key=len)

    def names(self) -> frozenset[str]:
        return frozenset.intersection(*(choice.names() for choice in self.choices))

    def _match(self, value: Value, found: Found, miss: Miss) -> Iterator[Found]:
        if found.values.get(self, value) is not value:
            miss._note(found, "it has two different values where it should have one")
            return
        for choice in self.choices:
            yield from choice._match(value, found._with(self, value), miss)


@dataclass(eq=False)
class _Reader(Pattern):
    of: Pattern
    accepts: Callable[[Node], bool]

    def _match(self, value: Value, found: Found, miss: Miss) -> Iterator[Found]:
        node = value.node
        if not isinstance(value, Constant) and value is node.outputs[0] and self.accepts(node):
            found = replace(found, nodes=tuple(dict.fromkeys((*found.nodes, node))))
            for x in node.inputs:
                if x.is_tensor and node.inputs.count(x) == 1:
                    yield from self.of._match(x, found, miss)


@dataclass(eq=False)
class _Op(Pattern):
    kinds: tuple[str, ...]
    positional: tuple[Pattern, ...]
    by_name: Mapping[str, Pattern]
    is_open: bool

    def root_kinds(self) -> frozenset[str]:
        return frozenset(kind.partition(".")[0] for kind in self.kinds)

    def fewest_ops(self) -> frozenset[Pattern]:
        arguments = (*self.positional, *self.by_name.values())
        return frozenset({self}).union(*(argument.fewest_ops() for argument in arguments))

    def names(self) -> frozenset[str]:
        arguments = (*self.positional, *self.by_name.values())
        return frozenset(name for argument in arguments for name in argument.names())

    def _match(self, value: Value, found: Found, miss: Miss) -> Iterator[Found]:
        node = value.node
        if self in found.values:
            if found.values[self] is value:
                yield found
            else:
                miss._note(found, "", node, f" is not the {self.kinds[0]} that it uses elsewhere")
            return
        is_kind = node.kind in self.kinds or f"{node.kind}.{node.overload}" in self.kinds
        arguments = self._arguments(node) if is_kind and value is node.outputs[0] else None
        if arguments is None:
            miss._note(found, "it has ", node, f" in place of {self.kinds[0].partition('.')[0]}")
            return
        found = replace(found._with(self, value), nodes=tuple(dict.fromkeys((*found.nodes, node))))
        for inputs in _operand_orders(node):
            yield from _match_all([(pattern, inputs[index]) for index, pattern in arguments], found, miss)

    def _arguments(self, node: Node) -> list[tuple[int, Pattern]] | None:
        """What each of the node's inputs must be, by position, or None if it takes other arguments."""
        if len(self.positional) > len(node.inputs) or not all(map(node.has_arg, self.by_name)):
            return None
        wanted = dict(enumerate(self.positional))
        if node.signature is not None:
            wanted |= {node.signature.positions[name]: pattern for name, pattern in self.by_name.items()}
            for index, argument in enumerate(node.signature.arguments):
                if index not in wanted and not self.is_open and argument.default is not REQUIRED:
                    wanted[index] = _Literal(argument.default)
        if len(wanted) < len(node.inputs) and not self.is_open:
            return None
        # Constants come first: they fail soonest, and a miss then names this node.
        return sorted(wanted.items(), key=lambda item: bool(item[1].root_kinds()))


def _match_all(pairs: list[tuple[Pattern, Value]], found: Found, miss: Miss) -> Iterator[Found]:
    if not pairs:
        yield found
        return
    pattern, value = pairs[0]
    for further in pattern._match(value, found, miss):
        yield from _match_all(pairs[1:], further, miss)


def _operand_orders(node: Node) -> Iterator[tuple[Value, ...]]:
    yield node.inputs
    if node.kind in _COMMUTATIVE and node.overload in ("Tensor", "Scalar"):
        first, second, *rest = node.inputs
        if first is not second and (not node.has_arg("alpha") or node.const("alpha") == 1):
            yield (second, first, *rest)


def is_same(first: Value, second: Value) -> bool:
    """Whether two values are one, or are equal integer constants."""
    data = constant(first), constant(second)
    return first is second or (type(data[0]) is type(data[1]) is int and data[0] == data[1])


def _is_equal(actual: Any, wanted: Any) -> bool:
    if type(actual) in (int, float) and type(wanted) in (int, float):
        return math.isclose(actual, wanted, rel_tol=_TOLERANCE) if type(wanted) is float else actual == wanted
    return type(actual) is type(wanted) and bool(actual == wanted)


def _label(node: Node) -> str:
    return node.name or {"prim::Param": "an argument", "prim::Constant": "a constant"}.get(
        node.kind, node.kind
    )
