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
from ...ir.patterns import Found, Pattern, op, operand
from ...program import Program


def _repeated(name: str) -> Pattern:
    return op("aten::reshape", op("aten::expand", ...), ...).named(name)


_ATTENTION = op(
    "aten::scaled_dot_product_attention",
    operand("query"),
    _repeated("keys"),
    _repeated("values"),
    ...,
    dropout_p=0,
    is_causal=False,
)


def group_heads(program: Program) -> bool:
    """Let attention with one query read keys and values that its heads share, rather than copies."""
    candidates = [found for node in program.walk() for found in _ATTENTION.find(node)]
    if not candidates:
        return False
    aliases, order = Aliases(program), {node: index for index, node in enumerate(program.walk())}
    grouped = [found.root for found in candidates if _can_skip_copies(found, aliases, order)]
    for attention in grouped:
        _rewrite(attention)
    return bool(grouped)


def _can_skip_copies(found: Found, aliases: Aliases, order: dict[Node, int]) -> bool:
    attention, copies = found.root, (found["keys"], found["values"])

    def asks_later_for_the_width(user: Node) -> bool:
        is_size = (user.kind, user.overload) == ("aten::size", "int")
        return is_size and user.const("dim") in (3, -1) and order[user] > order[attention]

    for copy in copies:
        if aliases.is_written(copy) or copy.node.block is not attention.block:
            return False
        if not all(user is attention or asks_later_for_the_width(user) for user in copy.users):
            return False
    return len({found["query"], *copies}) == 3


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
