"""Leaves one integer for each size that a model computes, so that patterns can compare them.

    %y = transpose(view(%x, [%b, %t, -1, 64]), 1, 2)
    %half = Int(floor_divide(NumToTensor(size(%y, 3)), tensor(2)))          %half is 32

A view whose sizes nobody asks for can then be left to the kernel that reads it.
"""

from collections.abc import Hashable
from types import EllipsisType

import torch

from ...analysis import effects
from ...analysis.aliasing import Aliases
from ...analysis.sizes import stated_size
from ...ir import Builder, Constant, Node, Value, types
from ...ir.data import identity
from ...ir.patterns import Found, Pattern, either, known, op, operand
from ...ops import kinds
from ...ops.geometry import NO_END
from ...program import Program
from ...simplify.freeze import fold_constants

_ON_INTEGERS = {
    "aten::add": "aten::add.int",
    "aten::sub": "aten::sub.int",
    "aten::mul": "aten::mul.int",
    "aten::floor_divide": "aten::floordiv.int",
    "aten::remainder": "aten::remainder.int",
    "aten::rsub": "aten::sub.int",
}
_COMPARISONS = kinds.aten("eq ne lt le gt ge")
_ON_SIZES = kinds.aten("size add sub mul floordiv")
_ITEM_OF_SHAPE = op("aten::__getitem__", op("aten::size", operand("x")).named("shape"), known("axis"))
_SPLIT = op(("aten::split", "aten::split_with_sizes", "aten::chunk"), operand("x"), Pattern(), known("axis"))
_RESHAPED = op(("aten::reshape", "aten::view"), operand("x"), ...).where(lambda y: not y.node.overload, "")
_RESHAPED_AGAIN = op("aten::reshape", either(op("aten::contiguous", _RESHAPED), _RESHAPED), ...)


def simplify_sizes(program: Program) -> bool:
    """Compute sizes as integers, each once, and from the op that stated them."""
    changed = _compute_with_integers(program)
    changed |= _ask_for_single_sizes(program)
    aliases, seen = Aliases(program), dict[Hashable, Node]()
    for node in program.walk():
        while _look_further_back(node, aliases):
            changed = True
        earlier = _known_result(node, aliases) or _earlier_duplicate(node, aliases, seen)
        if earlier is not None:
            node.replace_with(earlier)
            changed = True
    if changed:
        fold_constants(program)
    return changed


def _compute_with_integers(program: Program) -> bool:
    """A trace does its arithmetic on sizes with 0-d tensors, which takes a tenth of a decoding step."""
    aliases, changed = Aliases(program), False
    integers: dict[Value, Value] = {}
    for node in program.walk():
        if node.kind in ("aten::Int", "aten::ScalarImplicit") and node.inputs[0] in integers:
            node.replace_with(integers[node.inputs[0]])
            changed = True
        elif node.kind == "aten::Bool" and (answer := _compared(node.inputs[0], integers, aliases)):
            node.replace_with(answer)
            changed = True
        elif (integer := _as_integer(node, integers)) is not None and not aliases.is_written(node.output):
            integers[node.output] = integer
    return changed


def _compared(tensor: Value, integers: dict[Value, Value], aliases: Aliases) -> Value | None:
    """What a comparison of sizes holds, computed beside it. A trace's guards have these."""
    node = tensor.made_by(*_COMPARISONS)
    if node is None or node.has_arg("out") or node.inputs[0] not in integers or aliases.is_written(tensor):
        return None
    other = integers.get(node.inputs[1]) or _integer_constant(node.inputs[1])
    return None if other is None else Builder(node).op(f"{node.kind}.int", integers[node.inputs[0]], other)


def _as_integer(node: Node, integers: dict[Value, Value]) -> Value | None:
    """The integer that a node's 0-d result holds, computed beside it."""
    if node.kind == "prim::NumToTensor":
        return node.inputs[0] if node.inputs[0].type == types.INT else None
    if node.kind not in _ON_INTEGERS or len(node.inputs) < 2 or node.inputs[0] not in integers:
        return None
    other = integers.get(node.inputs[1]) or _integer_constant(node.inputs[1])
    if other is None or (node.has_arg("alpha") and node.const("alpha") != 1) or effects.written_inputs(node):
        return None
    operands = integers[node.inputs[0]], other
    return Builder(node).op(
        _ON_INTEGERS[node.kind], *(reversed(operands) if node.kind == "aten::rsub" else operands)
    )


def _integer_constant(value: Value) -> Constant | None:
    data = value.data if isinstance(value, Constant) else None
    if isinstance(data, torch.Tensor) and data.dtype == torch.int64 and data.dim() == 0:
        return Constant(int(data))
    return Constant(data) if type(data) is int else None


def _ask_for_single_sizes(program: Program) -> bool:
    """Rewrite a script's ``x.shape[i]`` as ``x.size(i)``."""
    aliases = Aliases(program)
    items = [found for node in program.walk() for found in _ITEM_OF_SHAPE.find(node)]
    items = [found for found in items if not aliases.is_edited(found["shape"])]
    for found in items:
        build = Builder.after(found["shape"].node)
        found.root.replace_with(build.op("aten::size.int", found["x"], found["axis"]))
    return bool(items)


def _look_further_back(node: Node, aliases: Aliases) -> bool:
    """Let a layer's reshape skip an earlier one, and a size be asked of the whole rather than of a part."""
    found = None
    # Other ops might see that the result has other strides.
    if node.kind == "aten::reshape" and all(user.kind == "aten::linear" for user in node.output.users):
        found = next(_RESHAPED_AGAIN.find(node), None)
    elif (node.kind, node.overload) == ("aten::size", "int"):
        found = _whole_of(node.inputs[0], node.const("dim"))
    if found is None or aliases.is_written(found["x"]) or aliases.is_written(node.inputs[0]):
        return False
    node.set_input(0, found["x"])
    return True


def _whole_of(part: Value, axis: int | EllipsisType) -> Found | None:
    """The split that gave the part, if that was along another axis."""
    found = _SPLIT.first(part.node.inputs[0]) if part.made_by("prim::ListUnpack") else None
    if found is None or not isinstance(axis, int) or part.node.inputs[0].users != [part.node]:
        return None
    return found if min(axis, found.const("axis")) >= 0 and axis != found.const("axis") else None


def _known_result(node: Node, aliases: Aliases) -> Value | None:
    """The earlier value that the node only repeats."""
    name = node.kind, node.overload
    if name == ("aten::size", "int") and node.const("dim") is not ...:
        x = node.inputs[0]
        is_fixed = isinstance(x, Constant) or not aliases.is_reshaped(x)
        return stated_size(x, node.const("dim")) if is_fixed else None
    if name == ("aten::slice", "Tensor") and not aliases.is_written(node.output):
        is_whole = node.const("start") in (0, None) and node.const("end") in (NO_END, None)
        return node.inputs[0] if is_whole and node.const("step") == 1 else None
    return None


def _earlier_duplicate(node: Node, aliases: Aliases, seen: dict[Hashable, Node]) -> Value | None:
    """The result of an equal op on sizes, or on a mask, which each layer repeats."""
    is_on_sizes = node.kind in _ON_SIZES and node.outputs[0].type == types.INT
    if not is_on_sizes and (not _prepares_a_mask(node, aliases) or aliases.escapes(node.output)):
        return None
    variables = [value for value in node.inputs if not isinstance(value, Constant)]
    if any(value.is_tensor and aliases.is_reshaped(value) for value in (*variables, node.output)):
        return None
    key = node.kind, *(identity(x.data) if isinstance(x, Constant) else x for x in node.inputs)
    earlier = seen.get(key)
    if earlier is not None and earlier.block in node.block.scopes():
        return earlier.output
    seen[key] = node
    return None


def _prepares_a_mask(node: Node, aliases: Aliases) -> bool:
    """T5 masks its position bias with ``where``, which gives a value for each head, query and key."""
    where = node.inputs[0].node if node.kind == "aten::contiguous" else node
    if where.kind == "aten::where" and node.output.is_tensor:
        tensors = [value for value in (*where.inputs, where.output, node.output) if value.is_tensor]
        return not any(map(aliases.is_written, tensors))
    return node.kind == "aten::unsqueeze"
