"""A 1x1 convolution as a linear layer whose rows are pixels, in the float graph or in a lowered one."""

from collections.abc import Callable, Sequence

from torch import Tensor

from ..ir import Builder, Node, Value


def linear_for(conv: Node, rows: Value, matrices: dict[int, Tensor]) -> Node:
    """The float layer that takes the convolution's place and name. Those of one weight share ``matrices``."""
    weight = conv.const("weight")
    matrix = matrices.setdefault(id(weight), weight.flatten(1))
    linear = Builder(conv).invoke("aten::linear", rows, matrix, conv.arg("bias"))
    linear.inherit(conv)
    return linear


def on_pixels(build: Builder, x: Value, strides: Sequence[int], linear: Callable[[Value], Value]) -> Value:
    """The convolution of a padded batch, by a kernel ``linear`` that takes a matrix and gives one."""
    for axis, stride in enumerate(strides, 2):
        if stride > 1:
            x = build.op("aten::slice.Tensor", x, axis, None, None, stride)
    pixels = build.op("aten::movedim.int", x, 1, -1)
    return build.inline(_as_image, linear(build.op("aten::flatten.using_ints", pixels, 0, -2)), pixels)


def _as_image(rows: Tensor, pixels: Tensor) -> Tensor:
    return rows.view(list(pixels.size()[:-1]) + [rows.size(1)]).movedim(-1, 1)
