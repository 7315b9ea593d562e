"""The requests that repair, the accuracy budget and a target's rewrites may put in place of a chosen one.

They come after the passes that choose schemes, and no pass changes them again.
"""

from collections.abc import Iterator
from dataclasses import replace

from ..backend.target import Candidate
from ..ir import Node
from ..ops import channel_axes, table
from ..ops.traits import Trait
from ..planning.passes import target_of
from ..program import Program
from ..quant.plan import MERGED_INTO
from ..quant.request import Origin, Request, Scheme
from .cost_model import is_worthwhile


def widen(present: Request) -> Request:
    """The request with weights of the usual width, on the accuracy budget's account."""
    return replace(present, weight_format=None, origin=Origin.COMPILER, reason="the accuracy budget needs it")


def ladder(layer: Node, present: Request, program: Program) -> list[Request]:
    """A layer's present request, then those of ever higher precision, for repair or a budget to climb.

    ``cost_model.time_under`` prices each.
    """
    raised = widen(present)
    rungs = [present]
    if present.bits < 8:
        rungs.append(raised)
    if channel_axes.is_dynamic_linear(layer):
        rungs += _linear_rungs(layer, raised, program)
    elif table.has(layer, Trait.RANGES_SAMPLES):
        rungs += _convolution_rungs(layer, raised, program)
    return [*rungs, replace(raised, scheme=Scheme.FLOAT, per_row=False, rotated=False)]


def _linear_rungs(layer: Node, raised: Request, program: Program) -> Iterator[Request]:
    per_row = replace(raised, scheme=Scheme.DYNAMIC, per_row=True)
    if not raised.per_row:
        yield per_row
    rotated = replace(per_row, rotated=True)
    may_rotate = not raised.rotated and "rotate_rows" not in program.options.skipped
    if may_rotate and is_worthwhile(layer, rotated, program):
        yield rotated
    if ("linear", Scheme.FLOAT16) in target_of(program).kernels:
        yield replace(raised, scheme=Scheme.FLOAT16, per_row=False, rotated=False)


def _convolution_rungs(layer: Node, raised: Request, program: Program) -> Iterator[Request]:
    ranged = per_sample(layer, raised, program) if raised.scheme is Scheme.STATIC else None
    if ranged is not None and is_worthwhile(layer, ranged, program):
        yield ranged


def per_sample(layer: Node, request: Request, program: Program) -> Request | None:
    """The request with a range for each sample, if the target can run the layer so."""
    kernel = target_of(program).kernels.get((table.describe(layer).name, Scheme.DYNAMIC))
    if kernel is None or not table.has(layer, Trait.RANGES_SAMPLES):
        return None
    ranged = replace(request, scheme=Scheme.DYNAMIC, per_row=True)
    candidate = Candidate(layer, (), (), None, None, None, ranged)
    return None if any(trap.applies(candidate) for trap in kernel.traps) else ranged


def merged_into(layer: Node) -> Request:
    """The request of an op that now only takes its part of ``layer``'s result."""
    return Request(Scheme.FLOAT, origin=Origin.COMPILER, reason=MERGED_INTO + layer.name)
