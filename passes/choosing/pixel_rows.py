"""Rewrites a 1x1 convolution that is to have a range for each row as a linear layer, whose rows are pixels.

It is for targets whose linear kernel finds each row's range itself. Their images are channels-last, so
``movedim`` copies nothing::

    %y = aten::conv2d(%x, W, b, ...)          %y = movedim(aten::linear(movedim(%x, -3, -1), W, b), -1, -3)
"""

from dataclasses import replace

from torch import Tensor

from ..analysis import shapes
from ..backend.pointwise_convolutions import linear_for
from ..ir import Builder, Node, Role, Value
from ..program import Program
from ..quant.precision import Precision, Scheme


def can_take_rows(layer: Node, program: Program) -> bool:
    """Whether the op is a convolution that the target can run with a range for each pixel."""
    if program.target is None or not program.target.takes_rows("linear", Scheme.DYNAMIC):
        return False
    return shapes.is_pointwise_convolution(layer) and set(layer.const("stride")) == {1}


def linearize_pixel_rows(program: Program) -> bool:
    """Turn 1x1 convolutions that are to have a range for each pixel into linear layers."""
    convolutions = [
        node
        for node in program.walk()
        if (request := program.requests.get(node.name)) and can_take_rows(node, program)
        if request.precision in (Precision.PER_ROW, Precision.ROTATED)
    ]
    flat: dict[int, Tensor] = {}
    for conv in convolutions:
        build = Builder(conv)
        linear = linear_for(conv, _moved(build, conv.inputs[0], -3, -1), flat)
        conv.replace_with(_moved(build, linear.output, -1, -3))
        if (seen := program.statistics.shapes.get(linear.name)) is not None:
            row_shapes = replace(seen, shape=_as_rows(seen.shape), input_shape=_as_rows(seen.input_shape))
            program.statistics = program.statistics.updated(shapes={linear.name: row_shapes})
    return bool(convolutions)


def _moved(build: Builder, x: Value, source: int, destination: int) -> Value:
    moved = build.op("aten::movedim.int", x, source, destination)
    moved.node.role = Role.PIXELS_AS_ROWS if destination == -1 else Role.ROWS_AS_PIXELS
    return moved


def _as_rows(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-3], *shape[-2:], *shape[-3:-2])
