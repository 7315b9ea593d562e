"""Lets a decoder's keys and values grow in place, with stock ops.

    %keys = cat([%old, %new], 2)        %keys = If(%in_place): _appended(%old, %new)
                                                else: cat([%old, %new], 2)

Stock ops cannot tell whether a longer view of a cache exists, which an append would overwrite. So ``forward``
gains the argument ``in_place``, for a caller that passes each cache only once.
"""

from torch import Tensor

from ...analysis import effects
from ...analysis.aliasing import Aliases
from ...ir import Builder, Value, types
from ...ir.patterns import Found, either, op, operand
from ...lowering.layout import relax_views
from ...program import Program

_JOINED = op("aten::cat", op("prim::ListConstruct", operand("old"), operand("new")), either(2, -2))


def grow_caches(program: Program) -> bool:
    """Have a decoder append to its cache without a copy, where its caller allows that."""
    if not program.settings.is_decoder:
        return False
    method = program.methods["forward"]
    joins = [found for node in method.body for found in _JOINED.find(node) if _extends_an_argument(found)]
    if not joins:
        return False
    # A cache with room to grow has other strides than a joined one.
    relax_views(program, Aliases(program))
    in_place = method.add_argument("in_place", types.BOOL, False)
    for found in joins:
        _rewrite(found, in_place)
    return True


def _extends_an_argument(found: Found) -> bool:
    old, operands = found["old"], found.root.inputs[0]
    is_argument = old.made_by("prim::ListUnpack") and old.node.inputs[0].made_by("prim::Param")
    return bool(is_argument) and effects.data_users(old) == [operands.node] and operands.users == [found.root]


def _rewrite(found: Found, in_place: Value) -> None:
    cat, users = found.root, found.root.output.users

    def joined(build: Builder) -> Value:
        cat.inputs[0].node.move_before(build.anchor)
        cat.move_before(build.anchor)
        return cat.output

    def appended(build: Builder) -> Value:
        return build.inline(_appended, found["old"], found["new"])

    cat.output.replace_uses(Builder(cat).choose(in_place, appended, joined), users)


def _appended(cache: Tensor, x: Tensor) -> Tensor:
    """A longer view of the cache's memory. A full cache moves to memory with a quarter more positions."""
    batch, heads, length, width = cache.size()
    total, capacity = length + x.size(2), cache.stride(1) // width
    strides = [heads * capacity * width, capacity * width, width, 1]
    # A sliding window has dropped the positions before the first.
    end = cache.storage_offset() // width + total
    if length > 0 and list(cache.stride()) == strides and end <= capacity:
        grown = cache.as_strided([batch, heads, total, width], strides)
    else:
        memory = x.new_empty([batch, heads, total + max(64, total // 4), width])
        # Saving a view writes all of its memory, which must hold nothing of an earlier owner.
        memory[:, :, total:].zero_()
        grown = memory.narrow(2, 0, total)
        grown.narrow(2, 0, length).copy_(cache)
    grown.narrow(2, length, x.size(2)).copy_(x)
    return grown
