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


def higher_precisions(layer: Node, current: Request, program: Program) -> list[Request]:
    """Requests of ever higher precision than the ``current`` one. The last is for float."""
    at_8_bits = replace(current, weight_format=None)
    found = [at_8_bits] if current.bits < 8 else []
    if current.precision is Precision.WINOGRAD:
        found.append(current.at(Precision.STATIC))
    if channel_axes.is_dynamic_linear(layer):
        if not current.precision.is_per_row:
            found.append(at_8_bits.at(Precision.PER_ROW))
        may_rotate = not current.precision.is_rotated and "rotate_rows" not in program.settings.skipped
        if may_rotate and is_worthwhile(layer, at_8_bits.at(Precision.ROTATED), program):
            found.append(at_8_bits.at(Precision.ROTATED))
        if ("linear", Scheme.FLOAT16) in target_of(program).kernels:
            found.append(at_8_bits.at(Precision.FLOAT16))
    elif current.scheme is Scheme.STATIC and can_run_per_sample(layer, at_8_bits, program):
        if is_worthwhile(layer, at_8_bits.at(Precision.PER_SAMPLE), program):
            found.append(at_8_bits.at(Precision.PER_SAMPLE))
    return [*found, at_8_bits.at(Precision.FLOAT)]


def can_run_per_sample(layer: Node, request: Request, program: Program) -> bool:
    kernel = target_of(program).kernels.get((table.describe(layer).name, Scheme.DYNAMIC))
    if kernel is None or not table.has(layer, Trait.DYNAMIC_PER_SAMPLE):
        return False
    return not kernel.refusal(Candidate(layer, request.at(Precision.PER_SAMPLE)))
