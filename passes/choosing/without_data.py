"""Chooses the convolutions that take a range for each sample when there is no calibration data.

Nothing will check the result, so only those are chosen that tolerate it in pretrained models: dense
ones on images, which read the model's input or other convolutions' rectified results.
"""

import torch

from ..analysis import effects
from ..analysis.flow import Flow
from ..ir import Node, Value
from ..ops import geometry, kinds, table
from ..ops.traits import Trait
from ..program import Program
from ..quant.precision import Scheme

# These leave channels about as even as a convolution made them.
_KEEPS_CHANNELS_EVEN = (
    Trait.MOVES | Trait.CONCATENATES | Trait.RESAMPLES | Trait.CLAMPS | Trait.COMMUTES_WITH_SCALING
)
_TRUSTED_PRODUCERS = kinds.CONVOLUTIONS | kinds.TRANSPOSED_CONVOLUTIONS | {"aten::batch_norm"}
# A first layer whose weights for two channels differ by more than this expects them in different units.
_MAX_SPREAD = 16.0


def convolutions(program: Program) -> list[tuple[Node, str | None]]:
    """The convolutions that could run per sample, each with the reason why it needs data, if it does."""
    target = program.target
    if target is None or not target.has_kernels or ("conv", Scheme.DYNAMIC) not in target.kernels:
        return []
    found = [node for node in program.walk() if _lacks_data(node, program)]
    if not found:
        return []
    flow = Flow(program)
    features = flow.after(node.output for node in program.walk() if table.has(node, Trait.LAYER))
    return [(conv, _why_data_is_needed(conv, flow, features)) for conv in found]


def _lacks_data(node: Node, program: Program) -> bool:
    request, op_def = program.requests.get(node.name), table.lookup(node)
    if request is None or op_def is None or not op_def.has(Trait.DYNAMIC_PER_SAMPLE) or op_def.refusal(node):
        return False
    return request.is_automatic and request.activation is None and bool(node.const("weight").numel())


def _why_data_is_needed(conv: Node, flow: Flow, features: set[Value]) -> str | None:
    """Why one range may not hold a sample. ``features`` are the values that any layer leads to."""
    if geometry.spatial_axes(conv) == 1:
        return "one range may lose the quiet parts of a sequence"
    if geometry.spatial_axes(conv) == 3:
        return "a volume has no range for each sample"
    if conv.const("groups") > 1:
        return "one range may lose a group whose channels are faint"
    if conv.inputs[0] not in features:
        norms = torch.linalg.vector_norm(conv.const("weight").detach().float(), dim=(0, 2, 3))
        is_even = norms.max() <= _MAX_SPREAD * norms.min()
        return None if is_even else "its weights suggest input channels of very different sizes"
    sources = flow.before(conv.inputs[:1], lambda edge: _keeps_channels_even(edge.node))
    untrusted = {x.node.kind for x in sources if not _keeps_channels_even(x.node)} - _TRUSTED_PRODUCERS
    return f"{min(untrusted)} may leave its input's channels too uneven for one range" if untrusted else None


def _keeps_channels_even(node: Node) -> bool:
    if node.kind.startswith("prim::"):
        return not effects.is_opaque(node)
    is_gain = (node.kind, node.overload) == ("aten::mul", "Scalar")
    return is_gain or table.describe_functional(node).has(_KEEPS_CHANNELS_EVEN)
