"""The precisions that a layer can be raised to on a target."""

from dataclasses import replace

from ..backend.target import Candidate
from ..ir import Node
from ..ops import channel_axes, table
from ..ops.traits import Trait
from ..planning.passes import target_of
from ..program import Program
from ..quant.precision import Precision, Scheme
from ..quant.request import Request
from .cost_model import is_worthwhile


def higher_precisions(layer: Node, present: Request, program: Program) -> list[Request]:
    """Requests of ever higher precision than the ``present`` one. The last is for float."""
    wide = replace(present, weight_format=None)
    found = [wide] if present.bits < 8 else []
    if channel_axes.is_dynamic_linear(layer):
        if not present.precision.is_per_row:
            found.append(wide.at(Precision.PER_ROW))
        may_rotate = not present.precision.is_rotated and "rotate_rows" not in program.settings.skipped
        if may_rotate and is_worthwhile(layer, wide.at(Precision.ROTATED), program):
            found.append(wide.at(Precision.ROTATED))
        if ("linear", Scheme.FLOAT16) in target_of(program).kernels:
            found.append(wide.at(Precision.FLOAT16))
    elif present.scheme is Scheme.STATIC and can_run_per_sample(layer, wide, program):
        if is_worthwhile(layer, wide.at(Precision.PER_SAMPLE), program):
            found.append(wide.at(Precision.PER_SAMPLE))
    return [*found, wide.at(Precision.FLOAT)]


def can_run_per_sample(layer: Node, request: Request, program: Program) -> bool:
    kernel = target_of(program).kernels.get((table.describe(layer).name, Scheme.DYNAMIC))
    if kernel is None or not table.has(layer, Trait.DYNAMIC_PER_SAMPLE):
        return False
    return not kernel.refusal(Candidate(layer, request.at(Precision.PER_SAMPLE)))
