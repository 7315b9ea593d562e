"""How much arithmetic an op has."""

import math

from ..ir import Node
from ..quant.statistics import Run
from . import table


def multiply_adds(node: Node, run: Run | None) -> int:
    """The multiply-adds of one call, at the largest shapes that calibration saw."""
    if run is None or not run.shape:
        return 0
    entry = table.describe(node)
    if entry.multiply_adds:
        return entry.multiply_adds(node, run)
    return math.prod(run.input_shape[:-1]) * sum(matrix.numel() for matrix in entry.matrices(node))
