"""Spares a decoding step the copy that gives each query head its own keys and values.

    %k = reshape(expand(%keys))        from [batch, groups, heads of a group, length, width]
    %v = reshape(expand(%values))
    %y = scaled_dot_product_attention(%q, %k, %v, %mask)

With one query for each head, the heads of a group can be rows of one head, which reads its keys and values
without a copy. The shapes are checked at run time, and any other call is computed as it was written.
"""

from torch import Tensor

from ...analysis.aliasing import Aliases
from ...backend.shared_heads import shared
from ...ir import Builder, Node, Value
from ...ir.patterns import op
from ...program import Program

_ATTENTION = op("aten::scaled_dot_product_attention", ..., dropout_p=0, is_causal=False)


def group_heads(program: Program) -> bool:
    """Let attention with one query read keys and values that its heads share, rather than copies."""
    candidates = [found.root for node in program.walk() for found in _ATTENTION.find(node)]
    if not (candidates := list(filter(_owns_copies, candidates))):
        return False
    aliases = Aliases(program)
    originals = {node: shared(node.arg("key"), node.arg("value"), aliases) for node in candidates}
    # The last goes first, as its keys may be the result of an earlier one.
    for attention, found in reversed(originals.items()):
        if found is not None:
            _rewrite(attention, *found)
    return any(originals.values())


def _owns_copies(attention: Node) -> bool:
    """Whether the keys and values are made beside the op, and serve it for nothing else."""
    return all(
        copy.users == [attention] and attention.inputs.count(copy) == 1 and copy.node.block is attention.block
        for copy in attention.inputs[1:3]
    )


def _rewrite(attention: Node, keys: Value, values: Value, repeats: Value) -> None:
    build, users = Builder(attention), attention.output.users
    query, key_copy, value_copy, mask, *settings = attention.inputs

    def as_rows(build: Builder) -> Value:
        rows = build.inline(_heads_as_rows, query, keys)
        return build.inline(_rows_as_heads, build.op(attention.kind, rows, keys, values, mask, *settings))

    def as_written(build: Builder) -> Value:
        for node in (key_copy.node, value_copy.node, attention):
            node.move_before(build.anchor)
        return attention.output

    is_step = build.inline(_is_one_step, query, keys, values, repeats, mask)
    attention.output.replace_uses(build.choose(is_step, as_rows, as_written), users)


def _is_one_step(query: Tensor, keys: Tensor, values: Tensor, repeats: int, mask: Tensor | None) -> bool:
    if query.dim() != 4 or keys.dim() != 4 or values.dim() != 4 or query.numel() == 0:
        return False
    if mask is not None and mask.dim() > 2 and mask.size(-3) != 1:
        return False
    if mask is not None and mask.dim() > 1 and mask.size(-2) != 1:
        return False
    batch, groups = keys.size(0), keys.size(1)
    is_one_query = list(query.size()[:3]) == [batch, groups * repeats, 1]
    return is_one_query and values.size()[:2] == keys.size()[:2]


def _heads_as_rows(query: Tensor, keys: Tensor) -> Tensor:
    return query.reshape(query.size(0), keys.size(1), -1, query.size(3))


def _rows_as_heads(y: Tensor) -> Tensor:
    return y.flatten(1, 2).unsqueeze(2).contiguous()
