"""Makes squeeze-and-excite cost no pass over the image.

The convolution before it sums each channel as it writes, and the one after applies the gate as it reads::

    %x = convolution(...)                   %x, %mean = convolution_with_mean(...)
    %mean = adaptive_avg_pool(%x, [1, 1])
    %gate = ...                             %gate = ...
    %gated = multiply(%x, %gate)
    %y = convolution(%gated, ...)           %y = convolution(%x, ..., gate=%gate)
"""

from collections.abc import Container, Mapping, Sequence

from ...analysis import effects
from ...backend.fusions import FusedBlock, PlannedOp, chain, then
from ...backend.match import Match
from ...ir import Node, Value
from ...ir.patterns import Found, Pattern, either, op, operand
from ...ops import geometry, table
from ...program import Program
from ...quant.precision import Precision
from . import layers, schemas, spatial

_LAYERS = ("conv", "conv_transpose")


def is_gated(image: Value) -> bool:
    """Whether an image is both averaged and multiplied, which are quickest on its quantized values."""
    users = effects.data_users(image)
    return any(map(spatial.is_global_average, users)) and any(user.kind == "aten::mul" for user in users)


def keep_pooled_rows_flat(program: Program) -> bool:
    """Keep as rows the results of linear layers that were convolutions, so that activations fuse on."""
    changed = False
    for node in program.walk():
        view = _image_of_rows(node.inputs[0]) if node.inputs else None
        if view is None or view.output.users != [node] or view.block is not node.block:
            continue
        op_def, rows = table.lookup(node), view.inputs[0]
        is_undone = (view.kind, node.kind) == ("aten::unflatten", "aten::flatten")
        if is_undone and (node.const("start_dim"), node.const("end_dim")) == (-3, -1):
            node.replace_with(rows)
            view.erase()
            changed = True
        elif op_def is not None and op_def.name in schemas.ACTIVATIONS and not op_def.refusal(node):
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


def _pattern() -> Pattern:
    """A convolution with the gate before it, the global average after it, or both."""
    gated = then(op("aten::mul.Tensor", operand("image").where(is_gated, ""), operand("gate")), *_LAYERS)
    conv = either(gated, then(Pattern(), *_LAYERS))
    result = either(*(chain(conv, tail) for tail in schemas.LAYER_TAILS), conv).named("result")
    mean = then(result, "adaptive_avg_pool", "mean").where(lambda y: spatial.is_global_average(y.node), "")
    return either(mean, gated)


def _accepts(members: Sequence[PlannedOp], found: Found, quantized: Container[Value]) -> bool:
    has_gate, has_mean = "gate" in found, "result" in found
    if len(members) != 1 + has_gate + has_mean:
        return False
    conv = members[has_gate]
    others = [member.decision for member in members if member is not conv]
    if conv.decision.precision is not Precision.STATIC:
        return False
    if any(other.fused or not (other.inputs or other.has_float_kernel) for other in others):
        return False
    if has_gate and not (found["image"] in quantized and members[0].node.output.users == [conv.node]):
        return False
    if has_mean:
        mean = members[-1]
        is_alike = spatial.averaged_axes(mean.node) == geometry.spatial_axes(conv.node)
        return is_alike and found["result"] in quantized and mean.decision.output is None
    return True


def _emit(matches: Sequence[Match], operands: Mapping[str, Value]) -> list[Value | None]:
    has_gate, has_mean = "gate" in operands, "result" in operands
    conv = matches[has_gate]
    x, gating = conv.inputs[0], {}
    if has_gate:
        gating = {
            "gate": operands["gate"],
            "gated_scale": x.qparams.scale,
            "gated_zero_point": x.qparams.zero_point,
        }
    given = conv.unconverted(operands["image"]) if has_gate else x
    name = schemas.op("convolution_with_mean" if has_mean else "convolution")
    arguments = *schemas.operand(given), *layers.convolution_arguments(conv)
    y, *means = conv.build.invoke(name, *arguments, **gating).outputs
    means = [spatial.shaped_as_result(conv.build, matches[-1].node, mean) for mean in means]
    return [*[None] * has_gate, y, *means]


BLOCK = FusedBlock("squeeze-and-excite", _pattern(), _accepts, _emit, further_results=["result"])
