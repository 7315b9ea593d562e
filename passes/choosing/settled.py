"""The requests that the accuracy budget and a target's rewrites may put in place of a chosen one.

They come after the passes that choose schemes, and no pass changes them again.
"""

from dataclasses import replace

from ..ir import Node
from ..ops import channel_axes
from ..quant.plan import MERGED_INTO
from ..quant.request import Origin, Request, Scheme


def widen(present: Request) -> Request:
    """The request with weights of the usual width, on the accuracy budget's account."""
    return replace(present, weight_format=None, origin=Origin.COMPILER, reason="the accuracy budget needs it")


def ladder(layer: Node, present: Request) -> list[Request]:
    """A layer's present request, then those of ever higher precision, for the accuracy budget to climb."""
    raised = widen(present)
    rungs = [present]
    if present.bits < 8:
        rungs.append(raised)
    if channel_axes.is_dynamic_linear(layer):
        if not present.per_row:
            rungs.append(replace(raised, scheme=Scheme.DYNAMIC, per_row=True))
        # The kernels that rotate have no float16 twin.
        if not present.rotated:
            rungs.append(replace(raised, scheme=Scheme.FLOAT16, per_row=False))
    return [*rungs, replace(raised, scheme=Scheme.FLOAT, per_row=False)]


def merged_into(layer: Node) -> Request:
    """The request of an op that now only takes its part of ``layer``'s result."""
    return Request(Scheme.FLOAT, origin=Origin.COMPILER, reason=MERGED_INTO + layer.name)
