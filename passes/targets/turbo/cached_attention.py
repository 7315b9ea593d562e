"""Runs a decoder's rotary embedding, the appends to its cache and its attention in one call.

    %q = rotary(%x, ...); %k = rotary(%x, ...)
    %keys = append_in_place(%old_keys, %k)            %y, %keys, %values = cached_attention(%x, ...)
    %values = append_in_place(%old_values, %x, ...)
    %y = attention(%q, %keys, %values, ...)

For one token, calling these ops takes longer than their arithmetic. They still run if the kernel declines.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ...analysis.flow import are_read_after
from ...ir import Builder, Node, Value, types
from ...ir.patterns import is_same
from ...program import Program
from . import caches, transformer

_ROTARY_SETTINGS = ("cos", "sin", "axis", "half")


class _Call(NamedTuple):
    """A kernel's call, and the branch that gives its result or else torch's."""

    node: Node
    branch: Node

    @classmethod
    def behind(cls, result: Value, *kinds: str) -> "_Call | None":
        node = transformer.call_behind(result.node, kinds)
        return None if node is None else cls(node, result.node)

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.node, self.branch.inputs[0].node, self.branch

    def operand(self, name: str) -> tuple[Value, Value]:
        return self.node.arg(name), self.node.arg(f"{name}_view")

    def source(self, name: str, kind: str) -> "_Call | None":
        """The call whose result this one reads as it is."""
        is_whole = self.node.const(f"{name}_view") == []
        found = _Call.behind(self.node.arg(name), kind) if is_whole else None
        return found if found and found.branch.block is self.branch.block else None


def fuse_cached_attention(program: Program) -> bool:
    """Have one kernel rotate a decoder's queries and keys, append to its cache, and attend."""
    branches = (node.output for node in program.walk() if len(node.outputs) == 1)
    attentions = [call for result in branches if (call := _Call.behind(result, *transformer.ATTENTIONS))]
    changes = [_fuse(attention) for attention in attentions]
    return any(changes)


def _fuse(attention: _Call) -> bool:
    keys, values = (attention.source(name, caches.APPEND_IN_PLACE) for name in ("key", "value"))
    if keys is None or values is None or keys == values or attention.node.const("is_causal") is not False:
        return False
    rotaries = _rotaries(attention, keys)
    results = [call.branch.output for call in (attention, keys, values)]
    members = {node for call in (*rotaries, keys, values, attention) for node in call.nodes}
    inside = {
        *members,
        *(inner for node in members for block in node.blocks for inner in block.walk_with_ends()),
    }
    inner_values = (value for node in members for value in node.outputs if value not in results)
    if not all(inside.issuperset(value.users) for value in inner_values):
        return False
    if not are_read_after(results, attention.branch, besides=inside):
        return False
    query, key = [call.operand("x") for call in rotaries] or (attention.operand("query"), keys.operand("x"))
    build = Builder.after(attention.branch)
    call = build.invoke(
        caches.CACHED_ATTENTION,
        *query,
        *key,
        *values.operand("x"),
        keys.node.arg("cache"),
        values.node.arg("cache"),
        *map(attention.node.arg, ("mask", "scale", "enable_gqa", "repeats", "shape")),
        keys.node.arg("may_narrow"),
        *(map(rotaries[0].node.arg, _ROTARY_SETTINGS) if rotaries else ()),
    )
    branch = build.node("prim::If", [transformer.has_result(build, call)], [types.TENSOR] * len(results))
    taken, declined = branch.add_block(), branch.add_block()
    taken.end.set_inputs([transformer.as_tensor(Builder(taken.end, call), x) for x in call.outputs])
    for node in call.block:
        if node in members:
            node.move_before(declined.end)
    for old, new in zip(results, branch.outputs, strict=True):
        old.replace_uses(new, [user for user in old.users if user not in inside])
    declined.end.set_inputs(results)
    return True


def _rotaries(attention: _Call, keys: _Call) -> Sequence[_Call]:
    """The calls that rotate the query and the key alike, or none."""
    query, key = attention.source("query", transformer.ROTARY), keys.source("x", transformer.ROTARY)
    if query is None or key is None:
        return ()
    are_alike = all(is_same(query.node.arg(name), key.node.arg(name)) for name in _ROTARY_SETTINGS)
    return (query, key) if are_alike else ()
