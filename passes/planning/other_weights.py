"""Counts the float weights that belong to no layer, so that a plan's percentages cover the whole file."""

import torch
from torch import Tensor

from ..bridge.assembler import SlotRole
from ..ir import Constant
from ..ir.data import identity, tensors_in
from ..ops import table
from ..program import Program


def other_weight_bytes(program: Program) -> int:
    nodes = list(program.walk())
    owned = {identity(m) for node in nodes if (op_def := table.lookup(node)) for m in op_def.matrices(node)}
    constants = [value.data for node in nodes for value in node.inputs if isinstance(value, Constant)]
    parameters = [slot.value for slot in program.live_state().values() if slot.role is SlotRole.PARAMETER]
    others = {identity(x): x for x in tensors_in([constants, parameters]) if identity(x) not in owned}
    return sum(x.numel() * x.element_size() for x in others.values() if _is_weight(x))


def _is_weight(x: Tensor) -> bool:
    """Vectors, such as biases, are not counted for layers either. A tensor of two values is a mask."""
    is_dense = x.is_floating_point() and x.layout == torch.strided and x.numel()
    if not is_dense or sum(size > 1 for size in x.shape) < 2:
        return False
    x = x.half() if x.element_size() == 1 else x
    return bool(((x != x.amin()) & (x != x.amax())).any())
