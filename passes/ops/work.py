"""How much arithmetic and how many weights an op has."""

import math

from ..ir import Node
from ..quant.evidence import Run
from . import kinds, table

_PRODUCTS = kinds.aten("matmul mm bmm linear")


def multiply_adds(node: Node, run: Run | None) -> int:
    """For one call at the largest shapes that calibration saw."""
    if run is None or not run.shape:
        return 0
    entry = table.lookup(node)
    matrices = entry.matrices(node) if entry else []
    if node.kind in _PRODUCTS:
        return run.elements * run.input_shape[-1]
    if node.kind == "aten::scaled_dot_product_attention":
        return 2 * run.elements * run.shape[-2]
    if not entry or not matrices or entry.name.startswith("embedding"):
        return 0
    if entry.name == "conv":
        return run.elements * matrices[0][0].numel()
    if entry.name == "conv_transpose":
        return math.prod(run.input_shape) * matrices[0][0].numel()
    return math.prod(run.input_shape[:-1]) * sum(matrix.numel() for matrix in matrices)
