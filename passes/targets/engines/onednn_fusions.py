"""The fused kernels that only the onednn engine has.

``quantized::conv2d_add`` writes its result over the residual. So it is given a copy, and
``reuse_dead_residuals`` drops the copy where nothing else needs the original.
"""

from torch import Tensor

from ...analysis import effects, liveness
from ...backend.match import Match
from ...backend.target import MISSES_INPUT, Candidate, Kernel, Trap
from ...ir import Builder, Node, Role, Value
from ...ir.types import CHANNELS_LAST
from ...ops import geometry
from ...program import Program
from ...quant.precision import Scheme
from . import degenerate_shapes
from .convolutions import check_input
from .stable_layout import may_change_layout

_SUMS = ("quantized::conv2d_add", "quantized::conv2d_add_relu")


def fused(kernels: dict[tuple[str, Scheme], Kernel]) -> dict[tuple[str, Scheme], Kernel]:
    linear, conv = kernels["linear", Scheme.STATIC], kernels["conv", Scheme.STATIC]
    for activation in ("leaky_relu", "tanh"):
        linear = linear.with_fusion((activation,), _linear_with_activation)
    traps = [
        Trap("only conv2d fuses with an addition", lambda op: op.node.kind != "aten::conv2d"),
        Trap("the convolution's result is broadcast", _is_broadcast),
        MISSES_INPUT,
        Trap("it is depthwise with a multiplier", lambda op: geometry.has_channel_multiplier(op.node)),
        Trap("its result may be one column", lambda op: degenerate_shapes.misreads_columns(op.node)),
        Trap("it would reorder its weight slowly at other shapes", lambda op: may_change_layout(op.node)),
    ]
    for tail in (("add",), ("add", "relu")):
        conv = conv.with_fusion(tail, _conv_with_sum, traps)
    return {("linear", Scheme.STATIC): linear, ("conv", Scheme.STATIC): conv}


def is_fused(match: Match) -> bool:
    """Whether the group takes one of these kernels. Every engine can fuse a ReLU."""
    return any(not node.kind.startswith("aten::relu") for node in match.tail)


def _pack(match: Match, op: str, *settings: object) -> Value:
    # A packed weight keeps the kernel of its first use, with the fused op and its settings.
    weight = match.packer.tensor(match.weights[0], "as_qint8")
    return match.packer.pack(match.build, op, weight, match.bias, *settings, private_to=match.node.name)


def _linear_with_activation(match: Match) -> Value:
    build, (activation,) = match.build, match.tail
    op = activation.kind.replace("aten::", "quantized::linear_")
    arguments = (_pack(match, "quantized::linear_prepack"), *match.output_args, *activation.inputs[1:])
    y = build.op(op, match.x, *arguments)
    return y if match.rank == 2 else build.inline(_with_leading_axes_of, y, match.x)


def _with_leading_axes_of(y: Tensor, x: Tensor) -> Tensor:
    return y.view(list(x.size())[:-1] + [y.size(-1)])


def _is_broadcast(op: Candidate) -> bool:
    return op.shapes is None or op.last_shapes is None or op.shapes.shape != op.last_shapes.shape


def _conv_with_sum(match: Match) -> Value:
    build, residual = match.build, match.inputs[1].value
    stride, padding, dilation = (geometry.per_axis(match.node, k) for k in ("stride", "padding", "dilation"))
    packed = _pack(match, "quantized::conv2d_prepack", stride, padding, dilation, geometry.groups(match.node))
    margins = [2 * window.padding - window.span for window in geometry.windows(match.node)]
    # The kernel does not check shapes, so broadcast to its result's.
    x = build.inline(_with_batch_of, match.x, residual)
    check_input(match, frozenset({"onednn"}), x)
    shape = build.inline(_result_shape, x, match.weights[0].shape[0], margins, stride)
    copy = build.op("aten::clone", build.op("aten::expand", residual, shape), memory_format=CHANNELS_LAST[4])
    # The kernel's schema hides its write. This no-op write keeps torch from merging equal copies.
    accumulator = build.op("aten::requires_grad_", copy, False)
    y = build.op(_SUMS[len(match.tail) - 1], x, accumulator, packed, *match.output_args)
    y.node.role = Role.KERNEL
    return y if match.rank == 4 else build.inline(_without_added_batch, y, match.x, residual)


def _with_batch_of(x: Tensor, residual: Tensor) -> Tensor:
    if x.dim() == 3 or x.size(0) == 1:
        return x.expand(residual.size(0) if residual.dim() == 4 else 1, -1, -1, -1)
    return x


def _result_shape(x: Tensor, channels: int, margins: list[int], stride: list[int]) -> list[int]:
    height, width = (x.size(2) + margins[0]) // stride[0] + 1, (x.size(3) + margins[1]) // stride[1] + 1
    return [x.size(0), channels, height, width]


def _without_added_batch(y: Tensor, x: Tensor, residual: Tensor) -> Tensor:
    return y if max(x.dim(), residual.dim()) == 4 else y.squeeze(0)


def reuse_dead_residuals(program: Program) -> bool:
    """Let a fused sum overwrite its residual, if that is dead afterwards."""
    lives = liveness.Liveness(program)
    copies = [
        node.inputs[1].node.inputs[0].node
        for node in program.walk()
        if node.kind in _SUMS and node.role is Role.KERNEL
    ]
    needless = [copy for copy in copies if _is_last_use(copy.inputs[0].node, lives)]
    for copy in needless:
        residual = Builder(copy).op("aten::contiguous", copy.inputs[0], memory_format=CHANNELS_LAST[4])
        copy.replace_with(residual)
    return bool(needless)


def _is_last_use(use: Node, lives: liveness.Liveness) -> bool:
    """Whether the operand is a kernel's own result, of which no view exists and no element is read later."""
    residual, producer = use.inputs[0], use.inputs[0].node
    is_fresh = producer.kind.startswith("quantized::") and effects.returns_fresh_tensors(producer)
    return is_fresh and lives.dies_at(residual, use)
