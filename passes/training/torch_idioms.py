"""Simplifies the form that torch's own QAT modules give a layer with a batch norm.

shape = [1] * 4; shape[0] = -1
y = conv(x, fq(w * gain.reshape(shape)), zeros(dtype=x.dtype))
y = bn(y / gain + bias)
"""

import torch

from ..analysis import effects
from ..ir import Constant, Node, constant
from ..ir.patterns import known, op
from ..ops import channel_axes, table
from ..ops.traits import Trait
from ..program import Program


def make_operands_constant(program: Program) -> bool:
    """Make the shape that is built item by item a constant, and drop a layer's bias of zeros."""
    changed = False
    for node in program.walk():
        if node.kind == "aten::_set_item":
            changed |= _fold_shape(node)
        elif table.has(node, Trait.LAYER) and node.arg("bias").made_by("aten::zeros", "aten::zeros_like"):
            if node.arg("bias").users == [node]:
                node.set_arg("bias", Constant(None))
                changed = True
    return changed


_REPEATED = op("aten::mul", op("prim::ListConstruct", ...).named("unit"), known("count")).named("shape")
_EDITED_SHAPE = op("aten::_set_item", _REPEATED, known("index"), known("size"))


def _fold_shape(write: Node) -> bool:
    found = _EDITED_SHAPE.first(write.output)
    if found is None or found["shape"].node is not write.prev:
        return False
    shape, repeat, unit = found["shape"], write.prev, found["unit"].node
    count, index, size = map(found.const, ("count", "index", "size"))
    items = [constant(item) for item in unit.inputs]
    is_only_read = all(user is write or user.kind == "aten::reshape" for user in shape.users)
    is_known = all(isinstance(number, int) for number in (*items, count, index, size))
    if not (is_known and is_only_read and unit.output.users == [repeat] and not write.output.users):
        return False
    sizes = items * count
    sizes[index] = size
    write.erase()
    repeat.replace_with(Constant(sizes))
    return True


def fold_arithmetic(layer: Node) -> None:
    """Fold ``layer(x) / gain + bias`` into the layer."""
    while len(users := effects.data_users(layer.output)) == 1 and (step := users[0]).block is layer.block:
        is_sum = step.kind == "aten::add" and step.overload == "Tensor" and step.const("alpha") == 1
        if not (is_sum or (step.kind, step.overload) == ("aten::div", "Tensor")):
            return
        weight, bias, other = layer.const("weight"), layer.const("bias"), constant(step.inputs[1])
        channels = [len(channel_axes.by_output_channel(layer)), *[1] * (weight.dim() - 2)]
        is_per_channel = isinstance(other, torch.Tensor) and list(other.shape) in (channels, [1, *channels])
        if bias is ... or not is_per_channel:
            return
        other, bias = other.detach().flatten(), torch.zeros(channels[0]) if bias is None else bias.detach()
        if not is_sum:
            layer.set_arg("weight", Constant(channel_axes.scale_output_channels(layer, other.reciprocal())))
        layer.set_arg("bias", Constant(bias + other if is_sum else bias / other))
        step.replace_with(layer.output)
