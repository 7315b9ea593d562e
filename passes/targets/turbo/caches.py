"""Has a kernel append the new keys or values of attention to those of earlier tokens.

    %all = cat([%cache, %new], 2)                %all = append(%cache, %new)

A generator's cache grows in place. It is also kept in float16, if attention's result is quantized. Only the
kernels, the model's result and queries of sizes then see it so, and any other reader gets floats.
"""

import torch

from ...analysis import effects
from ...analysis.aliasing import Aliases
from ...ir import Builder, Node, Value
from . import heads, schemas, transformer

APPENDS = APPEND, APPEND_IN_PLACE = schemas.op("append"), schemas.op("append_in_place")
CACHED_ATTENTION, DECODER_LAYERS = schemas.op("cached_attention"), schemas.op("decoder_layers")


def as_stored(attention: Node, x: Value, aliases: Aliases, is_decoder: bool) -> Value:
    """The keys or values for an attention kernel to read in place of ``x``."""
    if is_decoder and heads.casts_to_float32(x):
        stored = x.node.inputs[0]
        x.replace_uses(stored, list(filter(effects.reads_only_metadata, x.users)))
        return stored
    parts = heads.cache_and_new(x, aliases)
    if parts is None:
        return x
    (cache, new), cat = parts, x.node
    build, users, operands = Builder(cat), x.users, (cache, *heads.source(new, aliases))
    if is_decoder:
        call = build.invoke(APPEND_IN_PLACE, *operands, attention.kind in transformer.INT16_ATTENTIONS)
    else:
        call = build.invoke(APPEND, *operands)

    def by_torch(fallback: Builder) -> Value:
        cat.move_before(fallback.anchor)
        return x

    has_result = transformer.has_result(build, call)
    stored = build.choose(has_result, lambda then: transformer.as_tensor(then, call.output), by_torch)
    x.replace_uses(stored, users)
    if is_decoder:
        floats = Builder.after(stored.node).op("aten::to.dtype", stored, torch.float32)
        stored.replace_uses(floats, [user for user in users if not _takes_any_dtype(user)])
    return stored


def _takes_any_dtype(user: Node) -> bool:
    """Whether the op only asks for a size, or passes the cache on to the method's result."""
    if effects.reads_only_metadata(user) or (user is user.block.end and user.block.owner is None):
        return True
    is_plumbing = user.kind in ("aten::slice", "prim::ListConstruct", "prim::TupleConstruct")
    return is_plumbing and all(map(_takes_any_dtype, effects.data_users(user.output)))
