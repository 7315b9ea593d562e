"""Spares a decoding step the copy that gives each query head its own keys and values.

    %k = reshape(expand(%keys))        from [batch, groups, heads of a group, length, width]
    %v = reshape(expand(%values))
    %y = scaled_dot_product_attention(%q, %k, %v, %mask)

With one query for each head, the heads of a group can be rows of one head, which reads its keys and values
where they lie. The shapes are checked at run time, and any other call is computed as it was written.
"""

from torch import Tensor

from ...analysis.aliasing import Aliases
from ...ir import Builder, Node, Value
from ...program import Program


def group_heads(program: Program) -> bool:
    """Let attention with one query read keys and values that its heads share, rather than copies."""
    attentions = [node for node in program.walk() if node.kind == "aten::scaled_dot_product_attention"]
    if not attentions:
        return False
    aliases, order = Aliases(program), {node: index for index, node in enumerate(program.walk())}
    grouped = [node for node in attentions if _has_repeated_heads(node, aliases, order)]
    for attention in grouped:
        _rewrite(attention)
    return bool(grouped)


def _has_repeated_heads(attention: Node, aliases: Aliases, order: dict[Node, int]) -> bool:
    def is_repeated(value: Value) -> bool:
        reshape = value.made_by("aten::reshape")
        if reshape is None or not reshape.inputs[0].made_by("aten::expand") or aliases.is_written(value):
            return False
        others = [user for user in value.users if user is not attention]
        return reshape.block is attention.block and all(map(asks_later_for_the_width, others))

    def asks_later_for_the_width(user: Node) -> bool:
        is_size = (user.kind, user.overload) == ("aten::size", "int")
        return is_size and user.const("dim") in (3, -1) and order[user] > order[attention]

    is_plain = attention.const("is_causal") is False and attention.const("dropout_p") == 0
    query, keys, values = attention.inputs[:3]
    return is_plain and len({query, keys, values}) == 3 and is_repeated(keys) and is_repeated(values)


def _rewrite(attention: Node) -> None:
    build, query, mask = Builder(attention), attention.inputs[0], attention.arg("attn_mask")
    reshapes = [value.node for value in attention.inputs[1:3]]
    is_step = build.inline(_is_one_step, query, mask, *reshapes[0].inputs, *reshapes[1].inputs)
    shared = [_shared_or_copied(build, is_step, reshape) for reshape in reshapes]
    attention.set_input(0, build.inline(_heads_as_rows, query, shared[0], is_step))
    users = attention.output.users
    result = Builder.after(attention).inline(_rows_as_heads, attention.output, is_step)
    attention.output.replace_uses(result, users)


def _shared_or_copied(build: Builder, is_step: Value, reshape: Node) -> Value:
    def copied(build: Builder) -> Value:
        reshape.move_before(build.anchor)
        return reshape.output

    users = reshape.output.users
    result = build.choose(
        is_step, lambda build: build.op("aten::select.int", reshape.inputs[0], 2, 0), copied
    )
    reshape.output.replace_uses(result, users)
    return result


def _is_one_step(
    query: Tensor,
    mask: Tensor | None,
    keys: Tensor,
    key_shape: list[int],
    values: Tensor,
    value_shape: list[int],
) -> bool:
    if query.dim() != 4 or query.size(2) != 1 or query.numel() == 0:
        return False
    if mask is not None and mask.dim() > 2 and mask.size(-3) != 1:
        return False
    if mask is not None and mask.dim() > 1 and mask.size(-2) != 1:
        return False
    if not (_repeats_heads(keys, key_shape) and _repeats_heads(values, value_shape)):
        return False
    return key_shape[:2] == [query.size(0), query.size(1)] and keys.size()[:3] == values.size()[:3]


def _repeats_heads(x: Tensor, shape: list[int]) -> bool:
    return (
        x.dim() == 5
        and x.stride(2) == 0
        and shape == [x.size(0), x.size(1) * x.size(2), x.size(3), x.size(4)]
    )


def _heads_as_rows(query: Tensor, keys: Tensor, is_step: bool) -> Tensor:
    return query.reshape(query.size(0), keys.size(1), -1, query.size(3)) if is_step else query


def _rows_as_heads(y: Tensor, is_step: bool) -> Tensor:
    return y.flatten(1, 2).unsqueeze(2).contiguous() if is_step else y
