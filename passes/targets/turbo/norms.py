"""Group and instance norms in float, with the activation after them, in the layout of the convolutions."""

import torch

from ...backend.match import Match
from ...backend.target import Candidate, Kernel, Trap
from ...ir import Value
from ...quant.precision import Scheme
from . import schemas

# With fewer channels, most lanes of each vector are unused.
_MIN_CHANNELS = 8


def kernels() -> dict[tuple[str, Scheme], Kernel]:
    traps = [
        Trap(f"its input is no image of at least {_MIN_CHANNELS} channels", _has_other_shape),
        Trap("its weight or its bias is no float32 vector", _has_other_parameters),
        schemas.SCALED_ELU,
    ]
    kernel = Kernel(
        schemas.op("group_norm"),
        _norm,
        traps,
        float_output=True,
        float_tails=schemas.ACTIVATION_TAILS,
        incidental=True,
    )
    return {(name, Scheme.FLOAT): kernel for name in ("group_norm", "instance_norm")}


def _has_other_shape(op: Candidate) -> bool:
    return op.shapes is not None and (len(op.shapes.shape) < 3 or op.shapes.shape[1] < _MIN_CHANNELS)


def _has_other_parameters(op: Candidate) -> bool:
    given = [x for x in map(op.node.const, ("weight", "bias")) if x is not None]
    return any(x.dtype != torch.float32 or x.dim() != 1 for x in given)


def _norm(match: Match) -> Value:
    node = match.node
    groups = node.arg("num_groups") if node.has_arg("num_groups") else None
    norm = groups, *map(node.arg, ("weight", "bias", "eps"))
    return match.build.op(
        schemas.op("group_norm"), node.inputs[0], *norm, *schemas.epilogue(match, match.tail)
    )
