"""Reshapes the float graph around linear layers, so that their kernel can fuse what follows them."""

from collections.abc import Hashable

from torch import Tensor

from ...analysis import effects
from ...analysis.aliasing import Aliases
from ...backend.fusions import then
from ...ir import Builder, Constant, Node, Value, constant
from ...ir.data import identity
from ...ir.patterns import op, operand
from ...ops import channel_axes, composite_table, table
from ...ops.composite import Composite
from ...ops.definition import results
from ...ops.transformer_blocks import decomposed_gelu, gelu_tanh
from ...planning.composites import fuse
from ...planning.matcher import Matcher
from ...program import Program
from ...quant.precision import Scheme
from ..rewrites.merge_linears import merge, merge_linears, merging_key
from . import schemas

_GATE = op("aten::mul.Tensor", then(operand("x"), *schemas.ACTIVATIONS), operand("other"))


def join_linears(program: Program) -> bool:
    """Bring each dynamic linear layer next to its activation, and merge those that share an input."""
    layers = [node for node in program.walk() if _is_dynamic(node, program)]
    changed = _recompose_gelus(program)
    if not layers:
        return changed
    aliases, joined = Aliases(program), dict[Hashable, Tensor]()
    for layer in layers:
        changed |= _hoist_view(layer, aliases) | _narrow_halves(layer)
    aliases = Aliases(program)
    for layer in layers:
        changed |= not layer.erased and _pair(layer, program, aliases, joined)
    # Quantizing an input again costs less than another pass over a result, or a second copy of an embedding.
    apart = set(Matcher(program).dynamic_epilogues().values())
    embeddings = {identity(node.const("weight")) for node in program.walk() if node.kind == "aten::embedding"}
    apart |= {layer for layer in layers if not layer.erased and identity(layer.const("weight")) in embeddings}
    return merge_linears(program, apart) or changed


def _is_dynamic(node: Node, program: Program) -> bool:
    request = program.requests.get(node.name)
    if request is None or request.scheme is not Scheme.DYNAMIC:
        return False
    return channel_axes.is_dynamic_linear(node) and not table.describe(node).refusal(node)


def _gate_of(x: Value) -> tuple[Node, Node, Value] | None:
    """For ``activation(x) * other``: the activation, the multiply and the other factor."""
    activation = effects.only_data_user(x)
    multiply = effects.only_data_user(activation.outputs[0]) if activation and activation.outputs else None
    found = next((each for each in _GATE.find(multiply) if each["x"] is x), None) if multiply else None
    return (activation, multiply, found["other"]) if activation and multiply and found else None


def _recompose_gelus(program: Program) -> bool:
    """Replace each tanh GELU that is written as arithmetic with torch's own op."""
    composite = Composite(gelu_tanh, [decomposed_gelu()])
    changed = fuse(program, [composite])
    composite_table.decompose(node for node in program.walk() if node.kind == composite.kind)
    program.name_nodes()
    return changed


def _hoist_view(layer: Node, aliases: Aliases) -> bool:
    """Rewrite ``linear(x).view(a, b, outputs)``, as GPT-2 has it, to ``linear(x.reshape(a, b, inputs))``."""
    view, *others = layer.output.users or [layer]
    if others or view.kind not in ("aten::view", "aten::reshape") or view.overload:
        return False
    listed, (outputs, inputs) = view.inputs[1].made_by("prim::ListConstruct"), layer.const("weight").shape
    if listed is None or view.inputs[1].users != [view] or view.block is not layer.block:
        return False
    sizes = [constant(size) for size in listed.inputs]
    if sizes[-1:] != [outputs] or -1 in sizes or aliases.is_written(layer.inputs[0]):
        return False
    listed.set_input(len(listed.inputs) - 1, Constant(inputs))
    layer.set_input(0, Builder(view).op("aten::reshape", layer.inputs[0], listed.output))
    layer.move_before(view)
    layer.rank = None
    view.replace_with(layer.output)
    return True


def _narrow_halves(layer: Node) -> bool:
    """Rewrite the halves of ``gate, up = linear(x).chunk(2, -1)`` as merging two layers does."""
    chunk, *others = layer.output.users or [layer]
    if others or chunk.kind != "aten::chunk" or (chunk.const("chunks"), chunk.const("dim")) != (2, -1):
        return False
    halves, (half, is_odd) = results(chunk), divmod(len(layer.const("weight")), 2)
    gating = _gate_of(halves[0]) if len(halves) == 2 else None
    if is_odd or gating is None or gating[2] is not halves[1]:
        return False
    build = Builder(chunk)
    halves[0].node.replace_with(*(build.op("aten::narrow", layer.output, -1, at, half) for at in (0, half)))
    chunk.erase()
    return True


def _pair(gate: Node, program: Program, aliases: Aliases, joined: dict[Hashable, Tensor]) -> bool:
    """Merge the layers of ``activation(gate(x)) * up(x)``, with the gate's half first."""
    gating, key = _gate_of(gate.output), merging_key(gate, program, aliases)
    if gating is None or key is None:
        return False
    activation, multiply, other = gating
    up = other.node
    if merging_key(up, program, aliases) != key or up.const("weight").shape != gate.const("weight").shape:
        return False
    if (gate.output.users, other.users) != ([activation], [multiply]) or multiply.block is not gate.block:
        return False
    later = up
    while later not in (gate, multiply):
        later = later.next
    if later is gate:
        gate.move_before(up)
    merge([gate, up], program, joined, as_views=True)
    return True
