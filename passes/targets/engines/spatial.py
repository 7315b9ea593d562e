"""Pooling, means, resizing and padding."""

from torch import Tensor

from ...bridge import types
from ...ir import Builder, Constant, Value, constant
from ...planning.request import Scheme
from ..match import Match
from ..target import Candidate, Kernel, Trap
from .elementwise import same_op


def kernels(engines: frozenset[str]) -> dict[tuple[str, Scheme], Kernel]:
    max_traps, average_traps = [], []
    if "qnnpack" in engines:
        single = Trap("qnnpack refuses a 1x1 pooling window", _pools_one_element)
        max_traps = [single, Trap("qnnpack has no max_pool3d", lambda op: op.node.kind.endswith("3d"))]
        average_traps = [single, Trap("qnnpack always divides by the whole window", _has_own_divisor)]
    no_mode = Trap("torch has no 8-bit kernel for this mode", lambda op: op.node.kind not in _UPSAMPLES)
    table = {
        "max_pool": Kernel("aten::max_pool{1,2,3}d", _pool, max_traps),
        "avg_pool": Kernel("aten::avg_pool{1,2,3}d", _pool, average_traps),
        "adaptive_avg_pool": Kernel("aten::adaptive_avg_pool{1,2,3}d", _pool),
        "mean": Kernel("aten::mean", same_op),
        "upsample": Kernel("aten::upsample_{nearest,bilinear}", _upsample, [no_mode]),
        "pad": Kernel("aten::pad", same_op),
    }
    return {(name, Scheme.STATIC): kernel for name, kernel in table.items()}


_UPSAMPLES = {"aten::upsample_nearest2d", "aten::upsample_nearest3d", "aten::upsample_bilinear2d"}


def _pool(match: Match) -> Value:
    axes = int(match.node.kind[-2])

    def pool(x: Value) -> Value:
        twin = match.repeat(match.node, x)
        # Unlike the float op, the kernel does not take one number for all axes.
        for name in ("kernel_size", "stride", "padding", "dilation"):
            if twin.has_arg(name) and twin.const(name) is not ...:
                twin.set_arg(name, Constant(match.per_axis(name, axes)))
        return twin.output

    return match.batched(axes + 2, pool)


def _upsample(match: Match) -> Value:
    node, build = match.node, match.build
    if "nearest" not in node.kind:
        return match.repeat(node, match.x).output
    # The kernel takes a shortcut whenever the size doubles, which is wrong for a factor such as 2.1.
    tests = [_test_whole(build, factors) for factors in node.inputs[2:]]
    if node.kind.endswith("3d"):
        # The one for volumes also refuses an empty batch.
        tests.append(build.op("aten::gt.int", build.op("aten::numel", match.x), 0))
    if all(test is True for test in tests):
        return _nearest(match)
    return match.guarded(build.op("aten::all.bool", list(map(build.value, tests))), _nearest)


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
    return match.build.inline(_unless_same_size, y, match.x) if match.node.kind.endswith("3d") else y


def _unless_same_size(y: Tensor, x: Tensor) -> Tensor:
    """The kernel scrambles a channels-last volume whose size stays the same."""
    return x if y.size() == x.size() else y


def _pools_one_element(op: Candidate) -> bool:
    window = op.node.const("kernel_size")
    return window is ... or all(size == 1 for size in window)


def _has_own_divisor(op: Candidate) -> bool:
    node = op.node
    if node.has_arg("divisor_override") and node.const("divisor_override") is not None:
        return True
    padding = node.const("padding")
    return node.const("count_include_pad") is not True and (padding is ... or any(padding))
