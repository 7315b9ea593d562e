"""Pooling, means, resizing and padding."""

from ...ir import Value, constant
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
    upsample_traps = [
        Trap("torch has no 8-bit kernel for this mode", lambda op: op.node.kind not in _UPSAMPLES),
        Trap("the kernel mistakes a factor near 2 for 2", _has_fractional_factor),
    ]
    table = {
        "max_pool": Kernel("aten::max_pool{1,2,3}d", _pool, max_traps),
        "avg_pool": Kernel("aten::avg_pool{1,2,3}d", _pool, average_traps),
        "adaptive_avg_pool": Kernel("aten::adaptive_avg_pool{1,2,3}d", _pool),
        "mean": Kernel("aten::mean", same_op),
        "upsample": Kernel("aten::upsample_{nearest,bilinear}", same_op, upsample_traps),
        "pad": Kernel("aten::pad", same_op),
    }
    return {(name, Scheme.STATIC): kernel for name, kernel in table.items()}


_UPSAMPLES = {"aten::upsample_nearest2d", "aten::upsample_nearest3d", "aten::upsample_bilinear2d"}


def _pool(match: Match) -> Value:
    return match.batched(int(match.node.kind[-2]) + 2, lambda x: match.repeat(match.node, x).output)


def _pools_one_element(op: Candidate) -> bool:
    window = op.node.const("kernel_size")
    return window is ... or all(size == 1 for size in window)


def _has_own_divisor(op: Candidate) -> bool:
    node = op.node
    if node.has_arg("divisor_override") and node.const("divisor_override") is not None:
        return True
    padding = node.const("padding")
    return node.const("count_include_pad") is not True and (padding is ... or any(padding))


def _has_fractional_factor(op: Candidate) -> bool:
    node = op.node
    assert node.signature is not None
    if "nearest" not in node.kind:
        return False
    factors = [constant(node.arg(name)) for name in node.signature.positions if name.startswith("scale")]
    flat = [f for factor in factors for f in (factor if isinstance(factor, list) else [factor])]
    return any(factor is ... or (factor is not None and factor % 1) for factor in flat)
