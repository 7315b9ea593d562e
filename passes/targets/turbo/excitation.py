"""Makes squeeze-and-excite cost no pass over the image.

The convolution before it sums each channel as it writes, and the one after applies the gate as it reads::

    %x = convolution(...)                   %x, %mean = convolution_with_mean(...)
    %mean = adaptive_avg_pool(%x, [1, 1])
    %gate = ...                             %gate = ...
    %gated = multiply(%x, %gate)
    %y = convolution(%gated, ...)           %y = convolution(%x, ..., gate=%gate)
"""

from ...analysis import effects
from ...analysis.aliasing import Aliases
from ...ir import Builder, Node, Value
from ...ops import table
from ...program import Program
from . import calls, spatial

_CONVOLUTION, _WITH_MEAN = calls.op("convolution"), calls.op("convolution_with_mean")


def is_gated(image: Value) -> bool:
    """Whether an image is both averaged and multiplied, which are quickest on its levels."""
    users = effects.data_users(image)
    return any(map(spatial.is_global_average, users)) and any(user.kind == "aten::mul" for user in users)


def keep_pooled_rows_flat(program: Program) -> bool:
    """Keep as rows the results of linear layers that were convolutions, so that activations fuse on."""
    changed = False
    for node in program.walk():
        view = _image_of_rows(node.inputs[0]) if node.inputs else None
        if view is None or view.output.users != [node] or view.block is not node.block:
            continue
        entry, rows = table.lookup(node), view.inputs[0]
        is_undone = (view.kind, node.kind) == ("aten::unflatten", "aten::flatten")
        if is_undone and (node.const("start_dim"), node.const("end_dim")) == (-3, -1):
            node.replace_with(rows)
            view.erase()
            changed = True
        elif entry is not None and entry.name in calls.ACTIVATIONS and not entry.refusal(node):
            node.set_input(0, rows)
            node.output.replace_uses(view.output)
            view.set_input(0, node.output)
            view.move_before(node.next)
            changed = True
    return changed


def _image_of_rows(value: Value) -> Node | None:
    """The view that was put after a linear layer in place of a convolution, if it made this value."""
    node = value.made_by("aten::unflatten", "aten::movedim")
    return node if node and not node.name else None


def fuse_excitations(program: Program) -> bool:
    """Let convolutions take in the global average after them, and the gate before them."""
    aliases, changed = Aliases(program), False
    for node in program.walk():
        if node.kind == _CONVOLUTION:
            changed |= _take_in_gate(node, aliases)
            changed |= _take_in_mean(node)
    return changed


def _take_in_mean(conv: Node) -> bool:
    means = (user for user in conv.output.users if _is_float_mean(user, len(conv.const("stride"))))
    mean = next((node for node in means if node.block is conv.block), None)
    if mean is None:
        return False
    fused = Builder(conv).invoke(_WITH_MEAN, *conv.inputs)
    mean.replace_with(fused.outputs[1])
    conv.replace_with(fused.outputs[0])
    return True


def _is_float_mean(node: Node, axes: int) -> bool:
    if node.kind != calls.op("adaptive_avg_pool"):
        return False
    return bool(node.const("size") == [1] * axes and node.const("scale") is None)


def _take_in_gate(conv: Node, aliases: Aliases) -> bool:
    product = conv.arg("x").made_by(calls.op("multiply"))
    if product is None or product.output.users != [conv] or product.block is not conv.block:
        return False
    image, gate = sorted((product.inputs[:3], product.inputs[3:6]), key=lambda x: not _has_mean(x[0]))
    if product.const("activation") != "none" or not _has_mean(image[0]) or aliases.is_written(gate[0]):
        return False
    floats = gate[0] if calls.is_float(*gate) else Builder(product).op(calls.op("dequantize"), *gate)
    settings = (floats, conv.arg("x_scale"), conv.arg("x_zero_point"))
    conv.set_inputs([*image, *conv.inputs[3:]])
    for name, setting in zip(("gate", "gated_scale", "gated_zero_point"), settings, strict=True):
        conv.set_arg(name, setting)
    product.erase()
    return True


def _has_mean(value: Value) -> bool:
    return value.node.kind == _WITH_MEAN and value is value.node.outputs[0]
