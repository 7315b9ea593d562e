"""Puts together the ops that ``run_decompositions`` took apart, so that rules and kernels find them.

    view(addmm(b, view(%x, [-1, 8]), permute(w)), [n, t, 4])      aten::linear(%x, w, b)
    %x * clamp(clamp(%x + 3, 0), None, 6) / 6                     aten::hardswish(%x)

These rules need the shapes that an exported graph states. An op that only has another name in the decomposed
form, such as ``native_layer_norm``, is left to ``canonicalize``. So is whatever the model spelled out itself.
"""

from collections.abc import Callable
from typing import NamedTuple

from ..analysis import effects
from ..analysis.aliasing import Aliases
from ..ir import Builder, Node, Value, constant, types
from ..ir.patterns import Found, Pattern, either, known, op, operand
from ..ir.rewrite_rules import RewriteRules
from ..ops import table
from ..ops.traits import Trait
from ..program import Program
from ..simplify.canonicalize import respell
from ..simplify.dead_code import remove_dead_code
from .read_notes import Notes, Shape


class _At(NamedTuple):
    """Where a rule writes its replacement, and what it may ask."""

    build: Builder
    notes: Notes

    def shape(self, value: Value) -> Shape:
        """The shape, which is empty if it is unknown. No rule applies to a tensor with no axes."""
        return self.notes.shape(value) or ()

    def is_float(self, value: Value) -> bool:
        return getattr(self.notes.dtype(value), "is_floating_point", False)


_LAYERS: RewriteRules[_At, Value] = RewriteRules()
# These come last, as they take away spellings that the rules for layers look for.
_LEFTOVERS: RewriteRules[_At, Value] = RewriteRules()


def recompose(program: Program, notes: Notes) -> None:
    """Remove the views that change nothing. In a graph without in-place ops, also apply the rules."""
    _remove_idle_views(program, notes)
    if not _is_functional(program):
        return
    has_new_strides = _remove_copies(program, notes)
    has_new_strides |= _apply(_LAYERS, program, notes)
    _apply(_LEFTOVERS, program, notes)
    # Training keeps ops as they are spelled, and simulates only those that have one result.
    for node in program.walk():
        if len(node.outputs) > 1:
            respell(node)
    aliases = Aliases(program)
    for view in program.walk():
        if (view.kind, view.overload) == ("aten::view", "") and not aliases.is_written(view.output):
            # The decomposed form has a view for each reshape that needed no copy with the example's strides.
            if has_new_strides or view not in notes.as_written:
                view.replace_with(Builder(view).op("aten::reshape", *view.inputs))


def _is_functional(program: Program) -> bool:
    """Whether the only writes come last, where the buffers and the inputs get their new values."""
    has_written = False
    for node in program.walk():
        if has_written and node.signature and node.kind not in ("aten::copy_", "aten::tensor"):
            return False
        has_written |= bool(effects.written_inputs(node))
    return True


def _remove_idle_views(program: Program, notes: Notes) -> None:
    aliases = Aliases(program)
    for node in program.walk():
        if node.kind in ("aten::view", "aten::reshape", "aten::expand") and not node.overload:
            x, shape = node.inputs[0], notes.shape(node.output)
            if shape is not None and shape == notes.shape(x) and not aliases.is_reshaped(node.output):
                node.replace_with(x)


def _remove_copies(program: Program, notes: Notes) -> bool:
    """Remove the copies that stand for dropout, or that only change strides, if nothing reads strides."""
    readers = [node for node in program.walk() if table.has(node, Trait.SEES_STRIDES)]
    if any((node.kind, node.overload) != ("aten::view", "") for node in readers):
        return False
    aliases = Aliases(program)
    clones = [node for node in program.walk() if node.kind == "aten::clone" and node not in notes.as_written]
    unseen = [
        node
        for node in clones
        if node.const("memory_format") not in types.CHANNELS_LAST.values()
        and not (aliases.is_written(node.inputs[0]) or aliases.is_written(node.output))
        and not aliases.escapes(node.output)
    ]
    for node in unseen:
        node.replace_with(node.inputs[0])
    return bool(unseen)


def _apply(rules: RewriteRules[_At, Value], program: Program, notes: Notes) -> bool:
    changed = False
    for node in program.walk():
        while node not in notes.as_written and (result := rules.apply(_At(Builder(node), notes), node)):
            is_new = result not in notes.examples
            if node.output in notes.examples:
                notes.examples.setdefault(result, notes.examples[node.output])
            node.replace_with(result)
            changed = True
            if not is_new:
                break
            node = result.node
    remove_dead_code(program)
    return changed


def _reshaped(x: Pattern) -> Pattern:
    return op(("aten::view", "aten::reshape"), x, ...).where(lambda y: not y.node.overload, "")


_X = operand("x")
_ROWS, _MATRIX = _reshaped(_X).named("rows"), operand("matrix")
_ON_ROWS = either(op("aten::addmm", operand("bias"), _ROWS, _MATRIX), op("aten::mm", _ROWS, _MATRIX))
_PERMUTED = op("aten::permute", _X, known("order"))


@_LAYERS.matching(_reshaped(_ON_ROWS.named("product")))
def _linear(at: _At, found: Found) -> Value | None:
    """A linear layer whose input was flattened to a matrix."""
    x, bias = found["x"], found.values.get("bias")
    given, matrix = at.shape(x), at.shape(found["matrix"])
    if not matrix or given[-1:] != matrix[:1] or at.shape(found.root.output) != (*given[:-1], matrix[1]):
        return None
    if bias is not None and at.shape(bias) != matrix[1:]:
        return None
    at.build.path = found["product"].node.path
    weight = _swapped(at, found["matrix"]) or at.build.op("aten::t", found["matrix"])
    return at.build.op("aten::linear", x, weight, bias)


def _swapped(at: _At, value: Value) -> Value | None:
    """The tensor whose last two axes were swapped to give this one."""
    found, rank = _PERMUTED.first(value), len(at.shape(value))
    return found["x"] if found and found.const("order") == [*range(rank - 2), rank - 1, rank - 2] else None


_BATCHED = op("aten::bmm", *(_reshaped(operand(name)).named(f"flat_{name}") for name in ("left", "right")))


@_LAYERS.matching(_reshaped(_BATCHED))
def _matmul(at: _At, found: Found) -> Value | None:
    """A matmul whose leading axes were flattened to one."""
    result = at.shape(found.root.output)
    left, right = at.shape(found["left"]), at.shape(found["right"])
    if min(len(left), len(right)) < 2 or left[:-2] != right[:-2] or result != (*left[:-1], right[-1]):
        return None
    if (left[-2:], right[-2:]) != (at.shape(found["flat_left"])[1:], at.shape(found["flat_right"])[1:]):
        return None
    return at.build.op("aten::matmul", found["left"], found["right"])


@_LAYERS.on("aten::matmul", "aten::bmm")
def _broadcast_operand(at: _At, node: Node) -> Value | None:
    """A matmul broadcasts an operand itself, as it does a weight."""
    for index in (1, 0):
        expand, other = node.inputs[index].made_by("aten::expand"), at.shape(node.inputs[1 - index])
        if expand and not node.overload and len(small := at.shape(expand.inputs[0])) >= 2:
            full = at.shape(expand.output)
            if small[-2:] == full[-2:] and other[:-2] == full[:-2]:
                operands = [expand.inputs[0] if each == index else node.inputs[each] for each in (0, 1)]
                return at.build.op("aten::matmul", *operands)
    return None


def _number(data: float | Pattern) -> Pattern:
    return op("aten::scalar_tensor", data, ...)


def _attention_pattern() -> Pattern:
    scaled = [op("aten::mul.Scalar", operand(name), known(f"{name}_scale")) for name in ("query", "key")]
    product = (scaled[0] @ scaled[1]).named("product")
    kept = op("aten::where.self", operand("kept"), _number(0), _number(-float("inf")))
    scores = either(product + either(kept, Pattern()).named("mask"), product).named("scores")
    weights = op("aten::_softmax", scores, -1, False)
    is_seen = op("aten::logical_not", op("aten::eq.Scalar", scores, -float("inf")))
    sees_nothing = op("aten::logical_not", op("aten::any.dim", is_seen, -1, True))
    safe = op("aten::where.self", sees_nothing, op("aten::full_like", weights, 0, ...), weights)
    return safe @ operand("value")


@_LAYERS.matching(_attention_pattern())
def _attention(at: _At, found: Found) -> Value | None:
    query, key = found["query"], _swapped(at, found["key"])
    if key is None or at.shape(found["scores"]) != at.shape(found["product"]):
        return None
    if "mask" in found and at.notes.dtype(found["mask"]) != at.notes.dtype(query):
        return None
    mask = next((found[name] for name in ("kept", "mask") if name in found), None)
    scale = float(found.const("query_scale") * found.const("key_scale"))
    return at.build.op("aten::scaled_dot_product_attention", query, key, found["value"], mask, scale=scale)


@_LAYERS.matching(op("aten::permute", _PERMUTED, known("then")))
def _permuted_back(at: _At, found: Found) -> Value | None:
    order = [found.const("order")[axis] % len(found.const("order")) for axis in found.const("then")]
    return found["x"] if order == sorted(order) else None


def _activation(kind: str) -> Callable[[_At, Found], Value | None]:
    return lambda at, found: at.build.op(kind, found["x"]) if at.is_float(found["x"]) else None


_GATE = op("aten::clamp", op("aten::clamp", _X + 3, 0), None, 6)
_SOFTPLUS = op("aten::where.self", op("aten::gt.Scalar", _X, 20), _X, op("aten::log1p", op("aten::exp", _X)))
_ACTIVATIONS = {
    "aten::hardswish": (_X * _GATE) / 6,
    "aten::hardsigmoid": _GATE / 6,
    "aten::silu": _X * op("aten::sigmoid", _X),
    "aten::softplus": _SOFTPLUS,
    "aten::mish": _X * op("aten::tanh", op("aten::softplus", _X)),
}
for _kind, _pattern in _ACTIVATIONS.items():
    _LAYERS.matching(_pattern)(_activation(_kind))


@_LAYERS.matching(op("aten::mean.dim", _X, known("axes"), True))
def _mean(at: _At, found: Found) -> Value | None:
    """Adaptive pooling to one pixel, or the mean of an RMS norm, which is fused if its axis is -1."""
    x, axes, rank = found["x"], found.const("axes"), len(at.shape(found["x"]))
    if axes in ([-1, -2], [-1, -2, -3]) and rank - len(axes) in (1, 2):
        return at.build.op(f"aten::adaptive_avg_pool{len(axes)}d", x, [1] * len(axes))
    return at.build.op("aten::mean.dim", x, [-1], True) if rank and axes == [rank - 1] else None


@_LAYERS.matching(op("aten::where.self", operand("mask"), _number(known("fill")), _X))
def _masked_fill(at: _At, found: Found) -> Value | None:
    x, result = found["x"], found.root.output
    if not at.shape(x) or (at.shape(x), at.notes.dtype(x)) != (at.shape(result), at.notes.dtype(result)):
        return None
    return at.build.op("aten::masked_fill.Scalar", x, found["mask"], found["fill"])


@_LEFTOVERS.matching(op("aten::addmm", operand("bias"), _X, op("aten::transpose", operand("weight"), 0, 1)))
def _linear_on_matrix(at: _At, found: Found) -> Value | None:
    is_layer = at.shape(found["bias"]) == at.shape(found["weight"])[:1] != ()
    return at.build.op("aten::linear", found["x"], found["weight"], found["bias"]) if is_layer else None


@_LEFTOVERS.matching(_PERMUTED)
def _transpose(at: _At, found: Found) -> Value | None:
    order = found.const("order")
    moved = [axis for axis, source in enumerate(order) if axis != source % len(order)]
    return at.build.op("aten::transpose.int", found["x"], *moved) if len(moved) == 2 else None


@_LEFTOVERS.on("aten::squeeze")
def _squeeze(at: _At, node: Node) -> Value | None:
    axes = constant(node.inputs[1]) if node.overload == "dims" else ...
    return (
        None if axes is ... or len(axes) != 1 else at.build.op("aten::squeeze.dim", node.inputs[0], axes[0])
    )


@_LEFTOVERS.on("aten::view")
def _flatten(at: _At, node: Node) -> Value | None:
    given, result = at.shape(node.inputs[0]), at.shape(node.output)
    if node.overload or not 2 == len(result) < len(given) or result[0] != given[0]:
        return None
    return at.build.op("aten::flatten.using_ints", node.inputs[0], 1)
