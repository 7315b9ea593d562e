"""Fits requests to kernels that quantize each row of their input themselves."""

from dataclasses import replace

import torch
from torch import Tensor

from ..ir import Node
from ..ir.data import identity
from ..ops import channel_axes, table
from ..program import Program
from ..quant.request import Request, Scheme


def rotate_rows(program: Program) -> bool:
    """Have layers and tables rounded in a rotated basis, where the target's kernel can do that.

    Elsewhere rotation costs a float product, which is spent on the layers that calibration has not seen.
    Nothing else keeps a few large features from setting the step of their whole row.
    """
    if program.target is None:
        return False
    target, changed = program.target, False
    for name, node in program.named_nodes().items():
        request, entry = program.requests.get(name), table.lookup(node)
        if request is None or entry is None or request.literal or entry.weights != ("weight",):
            continue
        # A static layer may yet become dynamic, by a refusal or a budget.
        scheme = Scheme.DYNAMIC if request.scheme is Scheme.STATIC else request.scheme
        if target.takes_rows(entry.name, scheme):
            program.requests[name] = replace(
                target.adapted(entry.name, request.scheme, request), rotated=True
            )
            changed = True
        elif name not in program.evidence.runs and _gains_from_rotation(node, request):
            program.requests[name] = replace(request, rotated=True)
            changed = True
    return changed


def _gains_from_rotation(node: Node, request: Request) -> bool:
    is_per_row = request.scheme is Scheme.DYNAMIC and request.per_row
    return (
        request.is_automatic
        and is_per_row
        and request.weight_format is None
        and channel_axes.is_dynamic_linear(node)
    )


def tie_tables(program: Program) -> bool:
    """Make one tensor of a table and each weight that equals it, where the target can then store it once."""
    if program.target is None or not program.target.takes_rows("embedding", Scheme.WEIGHT_ONLY):
        return False
    changed = False
    tables = [node for node in program.walk() if table.describe(node).is_table and _matrix(node) is not None]
    for node in program.walk():
        is_reader = table.describe(node).is_table or channel_axes.is_linear(node)
        if not is_reader or (weight := _matrix(node)) is None:
            continue
        twin = next((each for each in tables if _are_equal(each.const("weight"), weight)), node)
        if identity(twin.const("weight")) != identity(weight):
            node.set_arg("weight", twin.arg("weight"))
            changed = True
    return changed


def _matrix(node: Node) -> Tensor | None:
    weight = node.const("weight")
    return weight if isinstance(weight, Tensor) and weight.layout == torch.strided else None


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return identity(first) == identity(second) or torch.equal(first, second)
