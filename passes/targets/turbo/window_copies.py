"""Saves copies of an image that is padded and shifted before it is cut into windows.

    %y = pad(%x, [0, 0, 0, %right, 0, %bottom])        %y = If(any amount is not 0): pad(...), else: %x
    %z = roll(%y, [-3, -3], [1, 2])                    %z = index_select of the pixels of %y

Torch copies a tensor that it pads by nothing, and copies it once for each axis that it rolls.
"""

import torch
from torch import Tensor

from ...analysis.aliasing import Aliases
from ...ir import Builder, Node, Value, constant
from ...ir.patterns import op, operand
from ...program import Program

_PADS = ("aten::pad", "aten::constant_pad_nd")
_NEEDS_PADDING = op(
    "aten::__or__",
    op("aten::any", operand("amounts")),
    op("aten::__not__", op("aten::is_contiguous", operand("x"))),
)


def save_window_copies(program: Program) -> bool:
    """Skip padding up to a multiple when it adds nothing, and roll two axes in one pass."""
    aliases = Aliases(program)
    pads = [node for node in program.walk() if _pads_to_a_multiple(node) and _may_alias(node, aliases)]
    rolls = [node for node in program.walk() if _rolls_pixels(node)]
    for pad in pads:
        _skip_if_empty(pad)
    for roll in rolls:
        shifts, (axis, _) = roll.const("shifts"), roll.const("dims")
        roll.replace_with(Builder(roll).inline(_rolled, roll.inputs[0], shifts, axis))
    return bool(pads or rolls)


def always_pad(program: Program) -> None:
    """Undo the skipping of padding. In an exported program, its branch would restrict the free sizes."""
    for branch in [node for node in program.walk() if node.kind == "prim::If" and len(node.outputs) == 1]:
        found = _NEEDS_PADDING.first(branch.inputs[0])
        then, otherwise = branch.blocks
        pad = then.results[0].made_by(*_PADS)
        if found and pad and list(then) == [pad] and not list(otherwise):
            if pad.inputs[:2] == (found["x"], found["amounts"]) and otherwise.results[0] is found["x"]:
                pad.move_before(branch)
                branch.replace_with(pad.output)


def _pads_to_a_multiple(node: Node) -> bool:
    """Whether each amount is zero or a remainder. Such padding is usually empty."""
    amounts = node.inputs[1].made_by("prim::ListConstruct") if node.kind in _PADS else None
    if amounts is None or amounts.output.users != [node]:
        return False
    return all(constant(amount) == 0 or amount.made_by("aten::remainder") for amount in amounts.inputs)


def _may_alias(pad: Node, aliases: Aliases) -> bool:
    """Whether nothing could tell if the result were the input itself."""
    x, y = pad.inputs[0], pad.output
    return not (aliases.is_written(x) or aliases.is_written(y) or aliases.escapes(y))


def _skip_if_empty(pad: Node) -> None:
    build, users, (x, amounts) = Builder(pad), pad.output.users, pad.inputs[:2]

    def padded(then: Builder) -> Value:
        pad.move_before(then.anchor)
        return pad.output

    # The copy of a tensor that is not contiguous may have other strides.
    has_gaps = build.op("aten::__not__", build.op("aten::is_contiguous", x))
    is_needed = build.op("aten::__or__.bool", build.op("aten::any.int", amounts), has_gaps)
    pad.output.replace_uses(build.choose(is_needed, padded, lambda _: x), users)


def _rolls_pixels(node: Node) -> bool:
    """Whether it rolls two neighbouring axes by constants."""
    if node.kind != "aten::roll":
        return False
    shifts, axes = node.const("shifts"), node.const("dims")
    if shifts is ... or axes is ... or len(shifts) != 2 or len(axes) != 2:
        return False
    return bool(0 <= axes[0] == axes[1] - 1)


def _rolled(x: Tensor, shifts: list[int], axis: int) -> Tensor:
    # Selecting is quick only if each pixel is a contiguous row.
    if x.dim() > axis + 2 and x.is_contiguous():
        height, width = x.size(axis), x.size(axis + 1)
        order = torch.arange(height * width, device=x.device).view(height, width).roll(shifts, [0, 1])
        y = x.flatten(axis, axis + 1).index_select(axis, order.flatten()).view(x.size())
    else:
        y = x.roll(shifts, [axis, axis + 1])
    return y
