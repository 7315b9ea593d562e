"""Values, nodes and blocks.

The form is TorchScript's: SSA with structured control flow, and torch's own op names. It differs
in three ways. Constants are operands, not nodes, and nothing ever writes to one. Module attributes
are reached by path, through ``state::get`` and ``state::set``. Every node knows its module path.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from ..reasons import NO_REASON
from . import origins, types
from .signatures import Signature
from .types import Type

GET_STATE = "state::get"
SET_STATE = "state::set"


class Value:
    """A node's result or a block's parameter."""

    __slots__ = ("_users", "node", "type")

    def __init__(self, type_: Type, node: Node) -> None:
        self.type = type_
        self.node = node
        # A set that keeps its order.
        self._users: dict[Node, None] = {}

    @property
    def users(self) -> list[Node]:
        return list(self._users)

    @property
    def is_tensor(self) -> bool:
        return types.is_tensor(self.type)

    def made_by(self, *kinds: str) -> Node | None:
        """The node that defines this value, if it is of one of these kinds."""
        return self.node if self.node.kind in kinds else None

    def replace_uses(self, new: Value, users: Iterable[Node] | None = None) -> None:
        for user in self.users if users is None else users:
            user.set_inputs([new if value is self else value for value in user.inputs])


class Constant(Value):
    """A value known at compile time. It belongs to no block and keeps no list of users."""

    __slots__ = ("data",)

    def __init__(self, data: Any, declared: Type = None) -> None:
        if isinstance(data, torch.dtype):
            data = types.dtype_code(data)
        super().__init__(types.of_data(data, declared), _CONSTANTS)
        self.data = data


def constant(value: Value, otherwise: Any = ...) -> Any:
    """The data of a constant. An unknown value gives ``...``, as ``None`` is a constant too."""
    return value.data if isinstance(value, Constant) else otherwise


class Role(Enum):
    """Why a node is in the graph, for the passes that must tell the model's ops from their own."""

    # The model's own op, or a helper that no later pass looks for.
    PLAIN = auto()
    # A quantize op of the reference graph.
    QUANTIZE = auto()
    # The first op of the quantization that a dynamic kernel does itself. Its first input is the kernel's.
    DYNAMIC_QUANTIZE = auto()
    # The multiply that smooths the input of linear layers.
    SMOOTHING = auto()
    # A shuffle or crop of a rewritten transposed convolution's result.
    SHUFFLE = auto()
    # The views before and after a linear layer that stands for a 1x1 convolution.
    PIXELS_AS_ROWS = auto()
    ROWS_AS_PIXELS = auto()
    # An op that an emitter marks as its own, where the model might hold one of the same kind.
    KERNEL = auto()
    # A slice of a merged linear layer's result, in place of one of the layers that were merged.
    MERGED = auto()
    # The run-time test that the input has the shapes that an analysis assumed. Later analyses assume it too.
    ASSUMPTION = auto()


class Members(NamedTuple):
    """The ops that a composite op stands for, and their multiply-adds in one call."""

    names: tuple[str, ...] = ()
    macs: int = 0


class Node:
    """One operation.

    ``path`` is the module whose code holds the op, and ``name`` identifies the op in its program.
    ``origin`` is equal for copies of one op that sit in several public methods. ``rank`` is the
    rank of the first input, where the op's original spelling enforced one. A node with a ``role``
    may name the op that it ``serves``. A composite op lists its ``members``. If an op is the root of a
    pattern that almost matched, ``near_miss`` says why it did not.
    """

    __slots__ = (
        "attrs", "block", "blocks", "inputs", "kind", "members", "name", "near_miss", "next",
        "origin", "outputs", "path", "prev", "rank", "role", "serves", "signature",
    )  # fmt: skip

    block: Block
    prev: Node
    next: Node

    def __init__(
        self,
        kind: str,
        inputs: Sequence[Value] = (),
        output_types: Iterable[Type] = (),
        signature: Signature | None = None,
        attrs: dict[str, Any] | None = None,
        path: str = "",
    ) -> None:
        self.kind = kind
        self.signature = signature
        self.attrs = attrs or {}
        self.path = path
        self.name = ""
        self.origin = ""
        self.rank: int | None = None
        self.role = Role.PLAIN
        self.serves = ""
        self.members, self.near_miss = Members(), NO_REASON
        self.blocks: list[Block] = []
        self.outputs = [Value(type_, self) for type_ in output_types]
        self.inputs: tuple[Value, ...] = ()
        self.set_inputs(inputs)

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name or self.path}>"

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    @property
    def overload(self) -> str:
        return self.signature.overload if self.signature else ""

    @property
    def erased(self) -> bool:
        return not hasattr(self, "block")

    def has_arg(self, name: str) -> bool:
        return self.signature is not None and name in self.signature.positions

    def arg(self, name: str) -> Value:
        """The input that the op's schema calls ``name``."""
        assert self.signature is not None
        return self.inputs[self.signature.positions[name]]

    def const(self, name: str) -> Any:
        return constant(self.arg(name))

    def set_arg(self, name: str, value: Value) -> None:
        assert self.signature is not None
        self.set_input(self.signature.positions[name], value)

    def set_input(self, index: int, value: Value) -> None:
        self.set_inputs((*self.inputs[:index], value, *self.inputs[index + 1 :]))

    def set_inputs(self, inputs: Sequence[Value]) -> None:
        for value in self.inputs:
            value._users.pop(self, None)
        self.inputs = tuple(inputs)
        for value in self.inputs:
            if not isinstance(value, Constant):
                value._users[self] = None

    def add_block(self, parameter_types: Iterable[Type] = ()) -> Block:
        self.blocks.append(Block(parameter_types, self))
        return self.blocks[-1]

    def move_before(self, anchor: Node) -> None:
        if not self.erased:
            self._unlink()
        self.block, self.prev, self.next = anchor.block, anchor.prev, anchor
        anchor.prev.next = anchor.prev = self

    def replace_with(self, *values: Value) -> None:
        """Hand this node's users over to ``values``, and erase it."""
        for old, new in zip(self.outputs, values, strict=True):
            old.replace_uses(new)
        self.erase()

    def erase(self) -> None:
        self._unlink()
        self._release()

    def inherit(self, other: Node) -> None:
        """Take over the identity of the op that this node replaces."""
        self.path, self.name, self.origin, self.rank = other.path, other.name, other.origin, other.rank
        self.role, self.serves = other.role, other.serves
        self.members, self.near_miss = other.members, other.near_miss

    def share_origin(self, before: Node) -> None:
        """Mark the nodes between ``before`` and this one as the parts of its replacement."""
        part, count = before.next, 0
        while part is not self:
            part.origin = origins.of_part(self.origin, count)
            part, count = part.next, count + 1

    def copy(self, inputs: Sequence[Value]) -> Node:
        """A detached copy on other inputs, without blocks."""
        output_types = [value.type for value in self.outputs]
        clone = Node(self.kind, inputs, output_types, self.signature, dict(self.attrs))
        clone.inherit(self)
        return clone

    def _unlink(self) -> None:
        self.prev.next, self.next.prev = self.next, self.prev

    def _release(self) -> None:
        self.set_inputs(())
        del self.block
        for block in self.blocks:
            for node in (*block, block.end):
                node._release()


_CONSTANTS = Node("prim::Constant")


class Block:
    """A sequence of nodes between a ``start`` that defines its parameters and an ``end`` that uses
    its results. A block with no ``owner`` is a whole method."""

    __slots__ = ("end", "owner", "start")

    def __init__(self, parameter_types: Iterable[Type] = (), owner: Node | None = None) -> None:
        self.owner = owner
        self.start = Node("prim::Param", output_types=parameter_types)
        self.end = Node("prim::Return")
        self.start.block = self.end.block = self
        self.start.next, self.end.prev = self.end, self.start

    @property
    def parameters(self) -> list[Value]:
        return self.start.outputs

    @property
    def results(self) -> tuple[Value, ...]:
        return self.end.inputs

    def __iter__(self) -> Iterator[Node]:
        """The nodes that are here now, less those that are erased on the way."""
        nodes = []
        node = self.start.next
        while node is not self.end:
            nodes.append(node)
            node = node.next
        return (node for node in nodes if not node.erased)

    def walk(self) -> Iterator[Node]:
        """Every node in program order, each before those nested in it."""
        for node in self:
            yield node
            for block in node.blocks:
                yield from block.walk()

    def walk_with_ends(self) -> Iterator[Node]:
        """As ``walk``, with each block's ``end`` after its nodes."""
        for node in (*self, self.end):
            yield node
            for block in node.blocks:
                yield from block.walk_with_ends()

    def scopes(self) -> Iterator[Block]:
        """This block, then those around it."""
        block = self
        while block.owner is not None:
            yield block
            block = block.owner.block
        yield block

    def copy_before(self, anchor: Node, arguments: Sequence[Value]) -> list[Value]:
        """Splice a copy of this block in before ``anchor``, and return its results."""
        return self._copy(anchor, dict(zip(self.parameters, arguments, strict=True)))

    def copy(self) -> Block:
        clone = Block(value.type for value in self.parameters)
        clone.end.set_inputs(self.copy_before(clone.end, clone.parameters))
        return clone

    def _copy(self, anchor: Node, copies: dict[Value, Value]) -> list[Value]:
        for node in self:
            clone = node.copy([copies.get(value, value) for value in node.inputs])
            clone.move_before(anchor)
            for block in node.blocks:
                inner = clone.add_block(value.type for value in block.parameters)
                copies.update(zip(block.parameters, inner.parameters, strict=True))
                inner.end.set_inputs(block._copy(inner.end, copies))
            copies.update(zip(node.outputs, clone.outputs, strict=True))
        return [copies.get(value, value) for value in self.results]
