"""The op table, which finds a node's op definition.

A new op needs a definition in ``quantized_ops``, a kernel in each target that can run it, and a test.
Ask the table at the time of use, as users register definitions after every module is imported.
"""

from dataclasses import replace

from ..ir import Node
from . import axes, axis_rules, float_ops, kinds, quantized_ops, view_rules
from .definition import Op
from .traits import OF_NAMED_OVERLOADS, Trait

UNKNOWN = Op("", frozenset(), schemes=())

_ENTRIES: dict[tuple[str, str], Op] = {}
# The definitions as they were before any user registered one.
_BUILT_IN: dict[tuple[str, str], Op] = {}
_OTHER_OVERLOADS = "*"
_AXES = {**axis_rules.rule.registered, **view_rules.rule.registered}


def register(op_def: Op) -> None:
    """Register the overloads that the definition names. Their built-in traits and rules still hold."""
    for kind in op_def.kinds:
        for overload in op_def.overloads:
            known = _BUILT_IN.get((kind, overload)) or _BUILT_IN.get((kind, _OTHER_OVERLOADS))
            _ENTRIES[kind, overload] = _completed(op_def, known) if known else op_def


def find(kind: str, overload: str) -> Op:
    """The definition of an op, which may have no schemes, or else ``UNKNOWN``."""
    return _ENTRIES.get((kind, overload)) or _ENTRIES.get((kind, _OTHER_OVERLOADS), UNKNOWN)


def describe(node: Node) -> Op:
    """The node's definition, whether it can be quantized or not."""
    return find(node.kind, node.overload)


def describe_functional(node: Node) -> Op:
    """As ``describe``, but an in-place op of torch's gets the definition of its functional form."""
    is_aten = node.kind.startswith("aten::")
    return find(kinds.functional(node.kind), node.overload) if is_aten else describe(node)


def axes_rule(node: Node) -> axes.Rule | None:
    """The rule for what the op, or its functional form, computes along each axis."""
    kind = kinds.functional(node.kind)
    return None if node.has_arg("out") else _AXES.get((kind, node.overload)) or _AXES.get((kind, None))


def has(node: Node, traits: Trait) -> bool:
    """Whether the node's definition has any of these traits."""
    return describe(node).has(traits)


def lookup(node: Node) -> Op | None:
    """The node's definition, if it can be quantized."""
    op_def = _ENTRIES.get((node.kind, node.overload))
    return op_def if op_def and op_def.schemes else None


def named(name: str) -> Op:
    """A definition of this name that can be quantized, or else ``UNKNOWN``."""
    return next((op_def for op_def in _ENTRIES.values() if op_def.name == name and op_def.schemes), UNKNOWN)


def op_defs() -> list[Op]:
    """One definition for each name that can be quantized, with all the kinds that have that name."""
    by_name: dict[str, Op] = {}
    for op_def in _ENTRIES.values():
        if op_def.schemes:
            earlier = by_name.get(op_def.name, op_def)
            by_name[op_def.name] = replace(op_def, kinds=frozenset({*earlier.kinds, *op_def.kinds}))
    return list(by_name.values())


def _completed(op_def: Op, known: Op) -> Op:
    """The definition, with its unset fields taken from the one that it replaces."""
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


def _register_built_in_ops() -> None:
    """Unlike a user's, these definitions also cover the overloads that they do not name, as float ops."""
    for op_def in quantized_ops.OP_DEFS:
        register(op_def)
        in_float = replace(op_def, schemes=(), weights=(), traits=op_def.traits & ~OF_NAMED_OVERLOADS)
        for kind in op_def.kinds:
            _ENTRIES.setdefault((kind, _OTHER_OVERLOADS), in_float)
    for op_def in float_ops.OP_DEFS:
        _ENTRIES.update({(kind, _OTHER_OVERLOADS): op_def for kind in op_def.kinds})
    _BUILT_IN.update(_ENTRIES)


_register_built_in_ops()
