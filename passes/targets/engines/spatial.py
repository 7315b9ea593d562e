"""Pooling, means, resizing and padding."""

import torch
from torch import Tensor

from ...backend import input_checks
from ...backend.data_movement import same_op
from ...backend.match import Match
from ...backend.target import MISSES_INPUT, Candidate, Kernel, Trap
from ...ir import Builder, Constant, Node, Value, constant, types
from ...ops import geometry, kinds
from ...quant.precision import Scheme
from . import strides


def kernels(engines: frozenset[str]) -> dict[tuple[str, Scheme], Kernel]:
    max_traps = [MISSES_INPUT]
    average_traps = []
    if "qnnpack" in engines:
        single = Trap("qnnpack refuses a 1x1 pooling window", _pools_one_element)
        max_traps += [
            single,
            Trap("qnnpack has no max_pool3d", lambda op: op.node.kind.endswith("3d")),
            Trap("qnnpack pads a dilated window with the input's edge", lambda op: pads_dilated(op.node)),
        ]
        average_traps = [
            single,
            Trap("qnnpack always divides by the whole window", lambda op: has_own_divisor(op.node)),
        ]
    no_mode = Trap("torch has no 8-bit kernel for this mode", lambda op: op.node.kind not in _UPSAMPLES)
    by_name = {
        "max_pool": Kernel("aten::max_pool{1,2,3}d", _pool, max_traps),
        "avg_pool": Kernel("aten::avg_pool{1,2,3}d", _pool, average_traps),
        "adaptive_avg_pool": Kernel("aten::adaptive_avg_pool{1,2,3}d", _pool),
        "mean": Kernel("aten::mean", _mean),
        "upsample": Kernel("aten::upsample_{nearest,bilinear}", _upsample, [no_mode]),
        "pad": Kernel("aten::pad", _pad),
    }
    return {(name, Scheme.STATIC): kernel for name, kernel in by_name.items()}


_UPSAMPLES = {"aten::upsample_nearest2d", "aten::upsample_nearest3d", "aten::upsample_bilinear2d"}


def _pool(match: Match) -> Value:
    axes = geometry.spatial_axes(match.node)

    def pool(x: Value) -> Value:
        twin = match.repeat(match.node, x if _is_global(match.node) else strides.unambiguous(match, x))
        # Unlike the float op, the kernel does not take one number for all axes.
        for name in ("kernel_size", "stride", "padding", "dilation"):
            if twin.has_arg(name) and twin.const(name) is not ...:
                twin.set_arg(name, Constant(geometry.per_axis(match.node, name)))
        if twin.kind in kinds.AVERAGE_POOLS:
            _check_window_fits(match.build, twin)
        return twin.output

    return match.batched(axes + 2, pool)


def _is_global(pool: Node) -> bool:
    """Whether the result has one position, and so the same memory in either layout."""
    sizes = pool.const("output_size") if pool.has_arg("output_size") else ...
    return sizes is not ... and all(size == 1 for size in sizes)


def _check_window_fits(build: Builder, pool: Node) -> None:
    # Average pooling gives an empty result, or pools a volume that is smaller than its window.
    axes = geometry.spatial_axes(pool)
    if axes == 3:
        build.inline(_check_volume, pool.inputs[0], pool.arg("kernel_size"))
    elif any(pool.const(name) is ... for name in ("kernel_size", "stride", "padding")):
        input_checks.require_sizes(build, pool.output, [1] * axes)
    else:
        least = [int(window.least_input > 1) for window in geometry.windows(pool)]
        input_checks.require_sizes(build, pool.output, least)


def _check_volume(x: Tensor, window: list[int]) -> None:
    for axis in range(3):
        input_checks.check_length(x, axis + 2, window[axis % len(window)])


def _mean(match: Match) -> list[Value]:
    # The kernel for contiguous memory fails if the strides say channels-last and it drops axes.
    keeps_axes = match.node.has_arg("keepdim") and match.node.const("keepdim") is True
    if not keeps_axes and _may_have_rank(match, 4, 5):
        match = match.on(match.build.inline(strides.plainly_contiguous, match.x))
    return same_op(match)


def _pad(match: Match) -> Value | list[Value]:
    # Torch cannot pad a quantized, channels-last volume.
    if _may_have_rank(match, 5):
        return match.build.inline(padded_with_zeros, match.x, match.node.arg("pad"))
    return same_op(match)


def padded_with_zeros(x: Tensor, sides: list[int]) -> Tensor:
    levels = torch.constant_pad_nd(x.int_repr(), sides, x.q_zero_point())
    return torch._make_per_tensor_quantized_tensor(levels, x.q_scale(), x.q_zero_point())


def _may_have_rank(match: Match, *ranks: int) -> bool:
    if match.rank is not None:
        return match.rank in ranks
    axes = match.features.axes if match.features else 0
    return not axes or axes + 1 in ranks or axes + 2 in ranks


def _upsample(match: Match) -> Value:
    match = match.on(strides.unambiguous(match, match.x))
    node, build = match.node, match.build
    if "nearest" not in node.kind:
        return _bilinear(match)
    # The kernel takes a shortcut whenever the size doubles, which is wrong for a factor such as 2.1.
    tests = [_test_whole(build, factors) for factors in node.inputs[2:]]
    if node.kind.endswith("3d"):
        # The one for volumes also refuses an empty batch.
        tests.append(build.op("aten::gt.int", build.op("aten::numel", match.x), 0))
    if all(test is True for test in tests):
        return _nearest(match)
    # So does the float op, on channels-last memory.
    return match.guarded(build.op("aten::all.bool", list(map(build.value, tests))), _nearest, contiguous=True)


def _bilinear(match: Match) -> Value:
    # Along an axis that keeps its size the float op ignores the factor, and the kernel does not.
    y = match.repeat(match.node, match.x).output
    if match.node.const("align_corners") is True or not any(map(_may_keep_size, match.node.inputs[3:])):
        return y
    return match.guarded(match.build.inline(_resizes_both_axes, y, match.x), lambda _: y)


def _may_keep_size(factors: Value) -> bool:
    """Whether an optional scale factor, or a list of them, may enlarge by less than one position."""
    data = constant(factors)
    if data is ... or data is None:
        return data is ...
    return any(1 < factor < 2 for factor in (data if isinstance(data, list) else [data]))


def _resizes_both_axes(y: Tensor, x: Tensor) -> bool:
    return y.size(2) != x.size(2) and y.size(3) != x.size(3)


def _test_whole(build: Builder, factors: Value) -> Value | bool:
    """Whether an optional scale factor, or a list of them, has no fraction."""
    if (data := constant(factors)) is not ...:
        return _are_whole(data if data is None or isinstance(data, list) else [data])
    is_list = types.holds_container(factors.type)
    return build.inline(_are_whole if is_list else _is_whole, factors)


def _is_whole(factor: float | None) -> bool:
    return factor is None or factor % 1.0 == 0.0


def _are_whole(factors: list[float] | None) -> bool:
    return factors is None or all([factor % 1.0 == 0.0 for factor in factors])


def _nearest(match: Match) -> Value:
    y = match.repeat(match.node, match.x).output
    if not match.node.kind.endswith("3d"):
        return y
    # The kernel for volumes lets an axis shrink to nothing.
    input_checks.require_sizes(match.build, y, [1, 1, 1])
    return match.build.inline(_unless_same_size, y, match.x)


def _unless_same_size(y: Tensor, x: Tensor) -> Tensor:
    # The kernel scrambles a channels-last volume whose size stays the same.
    return x if y.size() == x.size() else y


def _pools_one_element(op: Candidate) -> bool:
    window = op.node.const("kernel_size")
    return window is ... or all(size == 1 for size in window)


def pads_dilated(node: Node) -> bool:
    return any(window.padding and window.dilation > 1 for window in geometry.windows(node))


def has_own_divisor(node: Node) -> bool:
    if node.has_arg("divisor_override") and node.const("divisor_override") is not None:
        return True
    padding = node.const("padding")
    return node.const("count_include_pad") is not True and (padding is ... or any(padding))
