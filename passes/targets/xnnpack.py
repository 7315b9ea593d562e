"""What XNNPACK runs in 8 bits under ExecuTorch.

The result is a reference graph, which ``export_executorch`` writes as a ``.pte`` file. ExecuTorch gives
XNNPACK an op in 8 bits if all its operands come from a dequantize, and its result goes to a quantize. So a
static layer never gives floats. Activations such as hardswish and SiLU run in float.
"""

import math
from collections.abc import Sequence

import torch

from ..backend.costs import Convolution, Costs
from ..backend.reference_target import RELU, not_lowered
from ..backend.target import Candidate, Kernel, Target, Trap
from ..ir import Value
from ..ops import geometry, kinds, table, unsupported
from ..ops.traits import Trait
from ..quant.precision import Scheme
from ..quant.weight_limits import WEIGHT_LIMIT
from .rewrites.share_ranges import share_concatenated_ranges

NAME = "xnnpack"

_MOVES = kinds.aten("view reshape flatten unflatten permute transpose t movedim slice narrow contiguous")
# XNNPACK holds the results of these channels-last, and keeps that layout through the elementwise ops below.
_IMAGE_OPS = kinds.aten("conv2d conv_transpose2d max_pool2d")
_ELEMENTWISE = kinds.aten(
    "relu hardtanh clamp leaky_relu hardswish hardsigmoid sigmoid silu gelu add mul cat"
)
_MAX_ELEMENTWISE = 8
_MAX_RANK = 6
# The bounds of the factor that takes a kernel's integer sums or products to its result's scale. A layer's
# could be 256, but a large bias may make its weight's scale coarser than the plan can know.
_RESCALINGS = {"add": (2.0**-10, 2.0**8), "mul": (2.0**-16, 2.0**8), "layer": (2.0**-32, 2.0**7)}


def can_rescale(name: str, operands: Sequence[float], result: float) -> bool:
    """Whether the kernel for ``add``, ``mul`` or a ``layer`` takes operands and a result of these scales."""
    least, most = _RESCALINGS[name]
    return all(
        least <= scale / result < most for scale in (operands if name == "add" else [math.prod(operands)])
    )


def _scales_are_too_far(op: Candidate) -> bool:
    name, scales = table.describe(op.node).name, [operand.scale for operand in op.inputs]
    if table.has(op.node, Trait.LAYER):
        name, scales = "layer", [*scales, float(op.node.const("weight").detach().abs().max()) / WEIGHT_LIMIT]
    return op.output is not None and not can_rescale(name, scales, op.output.scale)


def _changes_range(op: Candidate) -> bool:
    return len({(each.scale, each.zero_point) for each in (*op.inputs, op.output) if each}) > 1


def _is_channels_last(value: Value, depth: int = _MAX_ELEMENTWISE) -> bool:
    node = value.node
    if node.kind in _IMAGE_OPS:
        return True
    if not depth or node.kind not in _ELEMENTWISE or (op_def := table.lookup(node)) is None:
        return False
    return any(_is_channels_last(operand, depth - 1) for operand in op_def.activations(node))


def _lacks_batch(op: Candidate) -> bool:
    return op.shapes is not None and op.shapes.ranks.start < geometry.spatial_axes(op.node) + 2


def _is_unusual_pool(op: Candidate) -> bool:
    if op.node.kind != "aten::max_pool2d" or unsupported.constant_settings(op.node):
        return True
    return any(window.stride > window.size for window in geometry.windows(op.node))


_VOLUME = Trap("XNNPACK has no kernel for volumes", lambda op: geometry.spatial_axes(op.node) > 2)
_UNBATCHED = Trap("its input has no batch axis", _lacks_batch)
_MANY_AXES = Trap(
    f"it has over {_MAX_RANK} axes",
    lambda op: op.shapes is not None and max(len(op.shapes.shape), len(op.shapes.input_shape)) > _MAX_RANK,
)
_NOT_FLOAT32 = Trap(
    "XNNPACK quantizes only float32",
    lambda op: op.shapes is not None and op.shapes.dtype != torch.float32,
)
_CHANGES_RANGE = Trap("XNNPACK needs one range for its operands and its result", _changes_range)
_CLAMP_TAIL = Trap(
    "ExecuTorch fuses hardtanh, but not clamp", lambda op: any(x.kind == "aten::clamp" for x in op.tail)
)
_FAR_SCALES = Trap("its result's scale is too far from those of its operands", _scales_are_too_far)
_LAYER_TRAPS = (_FAR_SCALES, _CLAMP_TAIL)
_LAYER_TAILS = (*RELU, ("clamp",))
_PER_SAMPLE_TRAPS = (
    Trap("only images have a range for each sample", lambda op: op.node.kind != "aten::conv2d"),
    Trap("it reads one channel in each group", lambda op: op.node.const("weight").shape[1] == 1),
    # ExecuTorch before 1.6 puts the transpose in the wrong place.
    Trap("its input is not channels-last yet", lambda op: not _is_channels_last(op.node.inputs[0])),
)


def _kernel(label: str, *traps: Trap, tails: tuple[tuple[str, ...], ...] = ()) -> Kernel:
    return Kernel(label, not_lowered, [_NOT_FLOAT32, _MANY_AXES, *traps], tails)


_KERNELS = {
    ("conv", Scheme.STATIC): _kernel("convolution", _VOLUME, _UNBATCHED, *_LAYER_TRAPS, tails=_LAYER_TAILS),
    ("conv", Scheme.DYNAMIC): _kernel("convolution", _UNBATCHED, *_PER_SAMPLE_TRAPS),
    ("conv_transpose", Scheme.STATIC): _kernel(
        "deconvolution", _VOLUME, _UNBATCHED, *_LAYER_TRAPS, tails=_LAYER_TAILS
    ),
    ("linear", Scheme.STATIC): _kernel("fully connected", *_LAYER_TRAPS, tails=_LAYER_TAILS),
    ("linear", Scheme.DYNAMIC): _kernel("fully connected"),
    ("add", Scheme.STATIC): _kernel("add", _FAR_SCALES, tails=RELU),
    ("mul", Scheme.STATIC): _kernel("multiply", _FAR_SCALES),
    ("cat", Scheme.STATIC): _kernel("concatenate", _CHANGES_RANGE),
    ("relu", Scheme.STATIC): _kernel("clamp", _CHANGES_RANGE),
    ("clamp", Scheme.STATIC): _kernel("clamp", _CHANGES_RANGE),
    ("max_pool", Scheme.STATIC): _kernel(
        "max pooling", Trap("XNNPACK has no such pool", _is_unusual_pool), _UNBATCHED, _CHANGES_RANGE
    ),
    ("shape", Scheme.STATIC): _kernel(
        "copy", Trap("XNNPACK has no such op", lambda op: op.node.kind not in _MOVES), _CHANGES_RANGE
    ),
    # ExecuTorch's own kernel looks up the bytes.
    ("embedding", Scheme.WEIGHT_ONLY): _kernel("embedding"),
}


def _depthwise_time(conv: Convolution) -> float:
    """A depthwise kernel has no use for dot product instructions, so it gains little over float."""
    return conv.multiply_adds / 50e3 if conv.is_depthwise else 0.0


# With dot product instructions, on Arm as on x86, a GEMM in 8 bits is about four times as fast as in float.
_COSTS = Costs(
    multiply_adds_per_microsecond=140e3,
    dynamic_call=2.0,
    row_ranges=0.0,
    slow_path=_depthwise_time,
    conversion_call=1.0,
    outputs_per_microsecond=1.2e3,
    sample_ranges=2.0,
)

XNNPACK = Target(
    NAME,
    _KERNELS,
    symmetric_weights=True,
    saturates=False,
    bounds_pairs=False,
    lowers=False,
    external=True,
    call_time=2.0,
    before_planning=[share_concatenated_ranges],
    costs=_COSTS,
)
