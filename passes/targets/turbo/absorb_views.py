"""Leaves the views and copies around attention to its kernels, which read and write any layout.

    %k = transpose(reshape(narrow(%y, -1, 64, 64), [%b, %t, -1, 32]), 1, 2)
    %z = reshape(transpose(attention(%q, [], repeat_kv(%k), [], ...), 1, 2), %shape)

becomes

    %z = attention(%q, [], %y, [-1, 64, 64, %b, %t, -1, 32], ..., repeats=2, shape=%shape)

The ops that a kernel absorbed move to the branch that runs if it declines. For one token they would
otherwise take longer than the kernel.
"""

from collections.abc import Iterator

from ...analysis import effects
from ...analysis.aliasing import Aliases
from ...analysis.sizes import is_size_of
from ...backend import shared_heads
from ...ir import Block, Builder, Constant, Node, Value, types
from ...ir.patterns import Found, Pattern, either, op, operand
from ...lowering.layout import relax_views
from ...ops import table
from ...program import Program
from ...reasons import Reason
from ...simplify.dead_code import remove_dead_code
from . import caches, heads, transformer

_ATTENTIONS = (*transformer.ATTENTIONS, *transformer.EAGER_ATTENTIONS)
_DECLINING = (*_ATTENTIONS, transformer.ROTARY, transformer.NORMALIZE, *caches.APPENDS)
_PLUMBING = ("prim::ListConstruct", "prim::ListUnpack", "aten::to", "aten::cat")


def absorb_views(program: Program) -> bool:
    """Let attention and rotary embedding read their operands without a copy, and write merged heads."""
    if not any(node.kind in _DECLINING for node in program.walk()):
        return False
    aliases = Aliases(program)
    # A kernel's result may have other strides than its body's.
    relax_views(program, aliases)
    for node in reversed(list(program.walk())):
        found = None if node.erased else next(_merges_of_heads(node, aliases), None)
        if found is not None:
            _write_merged(found)
    for call in program.walk():
        if call.kind in _ATTENTIONS:
            _read_attention_in_place(call, aliases, program.settings.is_decoder)
        elif call.kind == transformer.ROTARY:
            _read_in_place(call, "x", call.arg("x"), aliases)
    remove_dead_code(program)
    _sink_into_fallbacks(program)
    _explain_fallbacks(program)
    return True


def _call_behind(branch: Node) -> Node | None:
    return transformer.call_behind(branch, _DECLINING)


def _merged_heads() -> Pattern:
    y = operand("y").where(lambda y: _call_behind(y.node) is not None, "")
    # Hugging Face's traces state the shape that the result has already.
    own_shape = op("prim::ListConstruct", op("aten::size", y, 0), -1, operand("length"), operand("width"))
    swapped = heads.heads_swapped(either(op("aten::reshape", y, own_shape), y))
    dense = heads.maybe_contiguous(swapped)
    return either(heads.maybe_contiguous(op("aten::reshape", dense, operand("shape"))), dense)


_MERGED_HEADS = _merged_heads()


def _merges_of_heads(root: Node, aliases: Aliases) -> Iterator[Found]:
    """The ways in which ``root`` ends a chain of views that attention could write the result of."""
    if root.kind not in _MERGED_HEADS.root_kinds():
        return
    for found in _MERGED_HEADS.find(root):
        call, members = _call_behind(found["y"].node), set(found.nodes)
        assert call is not None
        if call.kind not in _ATTENTIONS or call.const("shape") is not None:
            continue
        inner = [found["y"], *(node.output for node in found.nodes[1:])]
        if any(not members.issuperset(value.users) for value in inner):
            continue
        if any(node.block is not call.block for node in members) or _has_effects_between(call, root):
            continue
        if aliases.is_written(root.output) or aliases.escapes(root.output):
            continue
        if "length" not in found or _states_own_shape(found, call, aliases):
            yield found


def _states_own_shape(found: Found, call: Node, aliases: Aliases) -> bool:
    query, value = call.arg("query"), call.arg("value")
    if aliases.is_reshaped(query) or aliases.is_reshaped(value):
        return False
    return is_size_of(found["length"], query, 2) and is_size_of(found["width"], value, 3)


def _has_effects_between(first: Node, last: Node) -> bool:
    while first is not last and not effects.has_effects(first):
        first = first.next
    return first is not last


def _write_merged(found: Found) -> None:
    root, branch = found.root, found["y"].node
    call, fallback = _call_behind(branch), branch.blocks[1]
    assert call is not None
    chain = [node for node in branch.block if node in found.nodes]
    # The sizes that the chain needs are known only by its end.
    for node in (call, branch.inputs[0].node, branch):
        node.move_before(root)
    call.set_arg("shape", found["shape"] if "shape" in found else Constant([]))
    for node in chain:
        node.move_before(fallback.end)
    branch.output.replace_uses(fallback.results[0])
    root.output.replace_uses(branch.output)
    fallback.end.set_inputs([root.output])


def _read_attention_in_place(call: Node, aliases: Aliases, is_decoder: bool) -> None:
    _read_in_place(call, "query", call.arg("query"), aliases)
    is_eager = call.kind in transformer.EAGER_ATTENTIONS
    key = heads.untransposed(call.arg("key")) if is_eager else call.arg("key")
    value = call.arg("value")
    if key is None or aliases.is_written(call.arg("key")):
        _read_in_place(call, "value", value, aliases)
        return
    shared = shared_heads.shared(key, value, aliases)
    if shared is not None:
        key, value, repeats = shared
        call.set_arg("repeats", repeats)
    if is_eager:
        call.set_arg("is_key_transposed", Constant(False))
    for name, x in (("key", key), ("value", value)):
        is_beside = not isinstance(x, Constant) and x.node.block is call.block
        _read_in_place(
            call, name, caches.as_stored(call, x, aliases, is_decoder) if is_beside else x, aliases
        )


def _read_in_place(call: Node, name: str, x: Value, aliases: Aliases) -> None:
    source, view = heads.source(x, aliases)
    call.set_arg(name, source)
    call.set_arg(f"{name}_view", Builder(call).value(view))


def _sink_into_fallbacks(program: Program) -> None:
    aliases = Aliases(program)
    for node in reversed(list(program.walk())):
        if not _only_rearranges(node) or shared_heads.reads_what_may_change(node, aliases):
            continue
        fallbacks = {_fallback_of(user, node.block) for value in node.outputs for user in value.users}
        fallback = fallbacks.pop() if len(fallbacks) == 1 else None
        if fallback is not None:
            node.move_before(fallback.start.next)


def _explain_fallbacks(program: Program) -> None:
    for node in program.walk():
        decision, branch = program.plan.decisions.get(node.name), node.block.owner
        call = _call_behind(branch) if branch else None
        if decision is not None and call is not None and not decision.merged_into:
            decision.reason = Reason(f"{call.kind} takes it in")


def _only_rearranges(node: Node) -> bool:
    if node.blocks or effects.has_effects(node):
        return False
    is_on_sizes = node.kind in ("aten::size", "aten::mul") and node.outputs[0].type == types.INT
    return is_on_sizes or node.kind in _PLUMBING or table.describe(node).name == "shape"


def _fallback_of(user: Node, outer: Block) -> Block | None:
    """The fallback, of a kernel in ``outer``, that holds ``user``."""
    for block in user.block.scopes():
        owner = block.owner
        if owner and _call_behind(owner) and owner.block is outer and block is owner.blocks[1]:
            return block
    return None
