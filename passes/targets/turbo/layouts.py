"""Keeps the channels of quantized tensors innermost through the ops with which torch would move them out.

Torch takes about as long to reorder an image's bytes as a convolution takes to compute them::

    %1 = reshape(%x, [%n, %groups, %channels, %h, %w])
    %2 = contiguous(transpose(%1, 1, 2))                  %2 = shuffle_channels(%1)
"""

from ...analysis import effects
from ...analysis.sizes import listed
from ...ir import Builder, Node, Role, Value, namespaces
from ...ir.patterns import either, op, operand
from ...ir.types import CONTIGUOUS
from ...program import Program
from . import schemas

_CONVOLUTIONS = tuple(map(schemas.op, ("convolution", "convolution_with_mean", "winograd_convolution")))
# Their results have one layout, whatever that of their operand.
_REARRANGING = (*_CONVOLUTIONS, schemas.op("max_pool"), "aten::contiguous")


def _has_five_axes(value: Value) -> bool:
    reshape = value.made_by("aten::reshape", "aten::view")
    return reshape is not None and len(listed(reshape.inputs[1]) or ()) == 5


_GROUPS = operand("groups").where(_has_five_axes, "it is no image with its channels in groups")
_SWAPPED = either(op("aten::transpose", _GROUPS, 1, 2), op("aten::transpose", _GROUPS, 2, 1))
_SHUFFLED = op("aten::contiguous", _SWAPPED, CONTIGUOUS)


def keep_channels_innermost(program: Program) -> bool:
    """Shuffle channels, and pad sequences, in the layout that the kernels read and write."""
    changed = False
    for node in program.walk():
        if node.role is not Role.KERNEL:
            continue
        if (found := _SHUFFLED.first(node.outputs[0])) and _only_kernels_see(node.output):
            node.replace_with(Builder(node).op(schemas.op("shuffle_channels"), found["groups"]))
            changed = True
        elif _pads_a_sequence(node):
            _pad_by_rows(node)
            changed = True
    return changed


def _only_kernels_see(quantized: Value) -> bool:
    """Whether the layout of this quantized tensor passes to no float tensor."""
    pending, seen = [quantized], {quantized}
    while pending:
        for user in effects.data_users(pending.pop()):
            if user.kind in _REARRANGING:
                continue
            if _gives_floats(user) or not user.outputs:
                return False
            pending += [value for value in user.outputs if value not in seen]
            seen.update(user.outputs)
    return True


def _gives_floats(node: Node) -> bool:
    if node.kind == schemas.op("dequantize"):
        return True
    return namespaces.of(node.kind) == schemas.NAMESPACE and node.const("scale") is None


def _pads_a_sequence(node: Node) -> bool:
    if node.kind != "aten::constant_pad_nd" or node.const("pad") is ... or len(node.const("pad")) != 2:
        return False
    users = effects.data_users(node.output)
    return bool(users) and all(u.kind in _CONVOLUTIONS and len(u.const("padding")) == 1 for u in users)


def _pad_by_rows(pad: Node) -> None:
    build = Builder(pad)
    rows = build.op("aten::transpose.int", pad.inputs[0], -1, -2)
    padded = build.op("aten::constant_pad_nd", rows, [0, 0, *pad.const("pad")], pad.arg("value"))
    pad.replace_with(build.op("aten::transpose.int", padded, -1, -2))
