"""Rewrites the convolutions of a squeeze-and-excite block, which see a single pixel, as linear layers.

At that size a convolution's set-up takes several times as long as its arithmetic::

    %p = aten::adaptive_avg_pool2d(%x, [1, 1])
    %y = aten::conv2d(%p, W, b, ...)          %y = unflatten(aten::linear(flatten(%p, -3), W, b))
"""

from dataclasses import replace

from torch import Tensor

from ..analysis import shapes
from ..backend.pointwise_convolutions import linear_for
from ..ir import Builder
from ..program import Program


def linearize_pooled_convolutions(program: Program) -> bool:
    """Turn 1x1 convolutions of globally pooled images into linear layers."""
    pooled = [
        node
        for node in program.walk()
        if (request := program.requests.get(node.name)) and not request.from_qconfig
        if shapes.is_pointwise_convolution(node) and shapes.pooled_from(node.inputs[0]) is not None
    ]
    flat: dict[int, Tensor] = {}
    for conv in pooled:
        build, weight = Builder(conv), conv.const("weight")
        linear = linear_for(conv, build.op("aten::flatten.using_ints", conv.inputs[0], -3), flat)
        linear.rank = None
        conv.replace_with(build.op("aten::unflatten.int", linear.output, -1, [len(weight), 1, 1]))
        if (seen := program.statistics.shapes.get(linear.name)) is not None:
            ranks = range(seen.ranks.start - 2, seen.ranks.stop - 2)
            flat_shapes = replace(seen, ranks=ranks, shape=seen.shape[:-2], input_shape=seen.input_shape[:-2])
            program.statistics = program.statistics.updated(shapes={linear.name: flat_shapes})
    return bool(pooled)
