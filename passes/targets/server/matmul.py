"""Gives pointwise convolutions a second form, for the CPUs on which their weight is packed as a matrix.

    if not %w.is_matrix:
      %y = onednn::qconv_pointwise(%x, %w.packed, ...)
    else:
      %y = image(onednn::qlinear_pointwise(rows(%x), %w.packed, ...))

Neither form will do alone. ``weights`` says what is wrong with the first, and without VNNI the second
takes twice as long for a few rows. Both read and write channels-last memory, so the rest are views.
"""

from torch import Tensor

from ...ir import Builder, Node, Value, types
from ...program import Program
from . import packed_weights

_MATRIX_HOLDERS = (packed_weights.Pointwise.__name__, packed_weights.Dynamic.__name__)


def offer_matmul(program: Program) -> bool:
    """Let each pointwise convolution run as a matrix product where the CPU calls for it."""
    convolutions = [node for node in program.walk() if _has_matrix_holder(node)]
    for conv in convolutions:
        _branch(conv)
    return bool(convolutions)


def _has_matrix_holder(node: Node) -> bool:
    if not node.has_arg("qw") or (attribute := node.arg("qw").made_by("prim::GetAttr")) is None:
        return False
    holder = attribute.inputs[0]
    return types.show(holder.type) in _MATRIX_HOLDERS


def _branch(conv: Node) -> None:
    build, users = Builder(conv), conv.output.users
    is_matrix = build.attribute(conv.arg("qw").node.inputs[0], "is_matrix", types.BOOL)

    def as_convolution(build: Builder) -> Value:
        conv.move_before(build.anchor)
        return conv.output

    result = build.choose(build.op("aten::__not__", is_matrix), as_convolution, lambda b: _matmul(b, conv))
    conv.output.replace_uses(result, users)


def _matmul(build: Builder, conv: Node) -> Value:
    x, stride = conv.arg("qx"), conv.const("stride")
    for axis, step in enumerate(stride, 2):
        if step > 1:
            x = build.op("aten::slice.Tensor", x, axis, None, None, step)
    pixels = build.op("aten::movedim.int", x, 1, -1)
    names = ["x_scale", "x_zero_point", "qw", "w_scale", "w_zero_point", "bias"]
    names += ["output_scale", "output_zero_point", "output_dtype"]
    shared = {name: conv.arg(name) for name in names}
    rows = build.inline(_pixels_as_rows, pixels)
    if conv.has_arg("qaccum"):
        other = build.inline(_pixels_as_rows, build.op("aten::movedim.int", conv.arg("qaccum"), 1, -1))
        summing: dict[str, object] = {"other_scale": conv.arg("accum_scale"), "other_zp": 0}
        summing |= {"binary_post_op": "sum", "binary_alpha": 1.0, "unary_post_op": "none"}
        summing |= {"unary_post_op_args": conv.arg("unary_scalars"), "unary_post_op_algorithm": ""}
        y = build.op("onednn::qlinear_pointwise.binary", rows, other=other, **shared, **summing)
    else:
        post_op = {"post_op_name": conv.arg("attr"), "post_op_args": conv.arg("scalars")}
        y = build.op("onednn::qlinear_pointwise", rows, **shared, **post_op, post_op_algorithm="")
    return build.op("aten::movedim.int", build.inline(_rows_as_pixels, y, pixels), -1, 1)


def _pixels_as_rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2).contiguous()


def _rows_as_pixels(matrix: Tensor, pixels: Tensor) -> Tensor:
    return matrix.view(list(pixels.size()[:-1]) + [matrix.size(1)])
