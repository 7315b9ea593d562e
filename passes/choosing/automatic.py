"""The requests that ops start from, where the user has made none."""

from torch.jit import ScriptModule

from ..ops import table
from ..ops.entry import Op
from ..program import Program
from ..quant.request import Request, Scheme


def automatic_requests(program: Program, observer: ScriptModule | None) -> dict[str, Request]:
    """A request for all that each op can have, which the other passes here will narrow down.

    ``observer`` is to watch the activations, and is None if there is no calibration data.
    """
    entries = {name: table.lookup(node) for name, node in program.named_nodes().items()}
    return {name: _most_for(entry, observer) for name, entry in entries.items() if entry}


def _most_for(entry: Op, observer: ScriptModule | None) -> Request:
    if entry.is_table:
        return Request(Scheme.WEIGHT_ONLY)
    if observer is not None:
        return Request(Scheme.STATIC, observer)
    if Scheme.DYNAMIC in entry.schemes_for(dynamic := Request(Scheme.DYNAMIC)):
        return dynamic
    return Request(Scheme.FLOAT, reason="it needs calibration data")
