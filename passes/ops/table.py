"""The op table, which finds a node's entry.

A new op needs an entry in ``quantized_ops``, a kernel in each target that can run it, and a test.
Ask the table at the time of use, as users register entries after every module is imported.
"""

from dataclasses import replace

from ..ir import Node
from . import float_ops, kinds, quantized_ops
from .definition import Op
from .traits import OF_NAMED_OVERLOADS, Trait

UNKNOWN = Op("", frozenset(), schemes=())

_ENTRIES: dict[tuple[str, str], Op] = {}
# The entries as they were before any user registered one.
_TORCHS: dict[tuple[str, str], Op] = {}
_OTHER_OVERLOADS = "*"


def register(op_def: Op) -> None:
    """Enter the overloads that the entry names. What jitquant knew of them still holds."""
    for kind in op_def.kinds:
        for overload in op_def.overloads:
            known = _TORCHS.get((kind, overload)) or _TORCHS.get((kind, _OTHER_OVERLOADS))
            _ENTRIES[kind, overload] = _completed(op_def, known) if known else op_def


def find(kind: str, overload: str) -> Op:
    """The entry of an op, which may have no schemes, or else ``UNKNOWN``."""
    return _ENTRIES.get((kind, overload)) or _ENTRIES.get((kind, _OTHER_OVERLOADS), UNKNOWN)


def describe(node: Node) -> Op:
    """The node's entry, whether it can be quantized or not."""
    return find(node.kind, node.overload)


def describe_functional(node: Node) -> Op:
    """As ``describe``, but an in-place op of torch's gets the entry of its functional form."""
    is_torchs = node.kind.startswith("aten::")
    return find(kinds.functional(node.kind), node.overload) if is_torchs else describe(node)


def has(node: Node, traits: Trait) -> bool:
    """Whether the node's entry has any of these traits."""
    return describe(node).has(traits)


def lookup(node: Node) -> Op | None:
    """The node's entry, if it can be quantized."""
    op_def = _ENTRIES.get((node.kind, node.overload))
    return op_def if op_def and op_def.schemes else None


def named(name: str) -> Op:
    """An entry of this name that can be quantized, or else ``UNKNOWN``."""
    return next((op_def for op_def in _ENTRIES.values() if op_def.name == name and op_def.schemes), UNKNOWN)


def op_defs() -> list[Op]:
    """One entry for each name that can be quantized, with the kinds of all entries of that name."""
    by_name: dict[str, Op] = {}
    for op_def in _ENTRIES.values():
        if op_def.schemes:
            earlier = by_name.get(op_def.name, op_def)
            by_name[op_def.name] = replace(op_def, kinds=frozenset({*earlier.kinds, *op_def.kinds}))
    return list(by_name.values())


def _completed(op_def: Op, known: Op) -> Op:
    """The entry, with what it leaves unsaid taken from the one that it replaces."""
    op_def = replace(
        op_def,
        traits=op_def.traits | known.traits,
        rank=op_def.rank or known.rank,
        dtype=op_def.dtype or known.dtype,
        features=op_def.features or known.features,
        multiply_adds=op_def.multiply_adds or known.multiply_adds,
    )
    if op_def.name != known.name:
        return op_def
    return replace(
        op_def,
        better_in_float=op_def.better_in_float or known.better_in_float,
        float_call=op_def.float_call or known.float_call,
    )


def _enter_torchs_ops() -> None:
    """Unlike a user's, these entries also speak for the overloads that they do not name, in float."""
    for op_def in quantized_ops.OP_DEFS:
        register(op_def)
    for op_def in quantized_ops.OP_DEFS:
        in_float = replace(op_def, schemes=(), weights=(), traits=op_def.traits & ~OF_NAMED_OVERLOADS)
        for kind in op_def.kinds:
            _ENTRIES.setdefault((kind, _OTHER_OVERLOADS), in_float)
    for op_def in float_ops.OP_DEFS:
        _ENTRIES.update({(kind, _OTHER_OVERLOADS): op_def for kind in op_def.kinds})
    _TORCHS.update(_ENTRIES)


_enter_torchs_ops()
