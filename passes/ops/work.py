"""Counts an op's multiply-adds."""

import math

from ..ir import Node
from ..quant.statistics import OpShapes
from . import table


def multiply_adds(node: Node, shapes: OpShapes | None) -> int:
    """The multiply-adds of one call, at the largest shapes that calibration saw."""
    if shapes is None or not shapes.shape:
        return 0
    op_def = table.describe(node)
    if op_def.multiply_adds:
        return op_def.multiply_adds(node, shapes)
    return math.prod(shapes.input_shape[:-1]) * sum(matrix.numel() for matrix in op_def.matrices(node))
