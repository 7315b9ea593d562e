"""Gives pointwise convolutions a second form, for the CPUs on which their weight is packed as a matrix.

    if not %w.is_matrix:
      %y = onednn::qconv_pointwise(%x, %w.packed, ...)
    else:
      %y = image(onednn::qlinear_pointwise(rows(%x), %w.packed, ...))

Neither form will do alone. ``packed_weights`` says what is wrong with the first, and without VNNI the second
takes twice as long for a few rows. Both read and write channels-last memory, so the rest are views.
"""

from functools import partial

from ...backend.pointwise_convolutions import on_pixels
from ...ir import Builder, Node, Role, Value, types
from ...program import Program


def pointwise_weight(build: Builder, holder: Value) -> Value:
    """The pack in a holder that has ``is_matrix``, marked so that ``offer_matmul`` finds its convolution."""
    weight = build.attribute(holder, "packed", types.TENSOR)
    weight.node.role = Role.KERNEL
    return weight


def offer_matmul(program: Program) -> bool:
    """Let each pointwise convolution run as a matmul where the CPU calls for it."""
    convolutions = [n for n in program.walk() if n.has_arg("qw") and n.arg("qw").node.role is Role.KERNEL]
    for conv in convolutions:
        _branch(conv)
    return bool(convolutions)


def _branch(conv: Node) -> None:
    build, users = Builder(conv), conv.output.users
    is_matrix = build.attribute(conv.arg("qw").node.inputs[0], "is_matrix", types.BOOL)

    def as_convolution(build: Builder) -> Value:
        conv.move_before(build.anchor)
        return conv.output

    def as_matmul(build: Builder) -> Value:
        return on_pixels(build, conv.arg("qx"), conv.const("stride"), partial(_matmul, build, conv))

    result = build.choose(build.op("aten::__not__", is_matrix), as_convolution, as_matmul)
    conv.output.replace_uses(result, users)


def _matmul(build: Builder, conv: Node, rows: Value) -> Value:
    names = ["x_scale", "x_zero_point", "qw", "w_scale", "w_zero_point", "bias"]
    names += ["output_scale", "output_zero_point", "output_dtype"]
    shared = {name: conv.arg(name) for name in names}
    rows = build.op("aten::contiguous", rows)
    if not conv.has_arg("qaccum"):
        post_op = {"post_op_name": conv.arg("attr"), "post_op_args": conv.arg("scalars")}
        return build.op("onednn::qlinear_pointwise", rows, **shared, **post_op, post_op_algorithm="")
    pixels = build.op("aten::movedim.int", conv.arg("qaccum"), 1, -1)
    other = build.op("aten::contiguous", build.op("aten::flatten.using_ints", pixels, 0, -2))
    summing: dict[str, object] = {"other_scale": conv.arg("accum_scale"), "other_zp": 0}
    summing |= {"binary_post_op": "sum", "binary_alpha": 1.0, "unary_post_op": "none"}
    summing |= {"unary_post_op_args": conv.arg("unary_scalars"), "unary_post_op_algorithm": ""}
    return build.op("onednn::qlinear_pointwise.binary", rows, other=other, **shared, **summing)
