"""Ops that only pick or move quantized values, and so need no arithmetic."""

from ...backend import input_checks
from ...backend.data_movement import pad_with_zero_point, same_op
from ...backend.match import Match
from ...backend.target import Candidate, Kernel, Trap
from ...ir import Builder, Value
from ...ops import geometry
from ...quant.precision import Scheme
from . import conversions
from .onednn import clamp_limits

_WIDEST_WINDOW = 16


def kernels() -> dict[tuple[str, Scheme], Kernel]:
    nearest_only = Trap(
        "only nearest 2-d resizing takes uint8", lambda op: op.node.kind != "aten::upsample_nearest2d"
    )
    by_name = {
        "shape": Kernel("the same aten op", same_op),
        "upsample": Kernel("aten::upsample_nearest2d", same_op, [nearest_only]),
        "relu": Kernel("aten::clamp", _clamp),
        "clamp": Kernel("aten::clamp", _clamp),
        "pad": Kernel("aten::constant_pad_nd", pad_with_zero_point),
        "cat": Kernel("aten::cat", _cat),
        "max_pool": Kernel(
            "aten::maximum", _max_pool, [Trap("its window is too wide or overhangs", _is_wide_or_overhangs)]
        ),
    }
    return {(name, Scheme.STATIC): kernel for name, kernel in by_name.items()}


def _clamp(match: Match) -> Value:
    low, high = clamp_limits(match.node, match.output)
    return match.x if low is None and high is None else match.build.op("aten::clamp", match.x, low, high)


def _cat(match: Match) -> Value:
    assert match.output is not None
    parts = [conversions.requantize(match.build, x.value, x.qparams, match.output) for x in match.inputs]
    return match.build.op("aten::cat", parts, match.node.arg("dim"))


def _is_wide_or_overhangs(op: Candidate) -> bool:
    rounds_up = op.node.const("ceil_mode")
    return any(
        window.size > _WIDEST_WINDOW or (rounds_up and window.span < window.padding + window.stride)
        for window in geometry.windows(op.node)
    )


def _max_pool(match: Match) -> Value:
    # Torch cannot pool channels-last uint8, so take maxima of shifted slices, axis by axis.
    build, x, windows = match.build, match.x, geometry.windows(match.node)
    overhangs = [match.node.const("ceil_mode") * (window.stride - 1) for window in windows]
    # Slices of an input that is too small would be empty.
    least = [window.least_input - overhang for window, overhang in zip(windows, overhangs, strict=True)]
    input_checks.require_sizes(build, x, [size if size > 1 else 0 for size in least])
    sides: list[int] = []
    for window, overhang in zip(windows, overhangs, strict=True):
        sides = [window.padding, window.padding + overhang, *sides]
    if any(sides):
        x = build.op("aten::constant_pad_nd", x, sides, 0)
    for axis, window in enumerate(windows, -len(windows)):
        x = _running_maximum(build, x, axis, window)
    return x


def _running_maximum(build: Builder, x: Value, axis: int, window: geometry.Window) -> Value:
    starts = range(0, window.span, window.dilation)
    result, *others = (
        build.op("aten::slice.Tensor", x, axis, start, start + 1 - window.span or None, window.stride)
        for start in starts
    )
    for other in others:
        result = build.op("aten::maximum", result, other)
    return result
