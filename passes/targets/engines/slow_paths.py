"""Where each engine's kernels are slow."""

from ...backend.costs import Convolution, Costs

# These kernels work pixel by pixel, and vectorize only along the channels.
_MIN_CHANNELS = {
    "aten::upsample_bilinear2d": 12,
    "aten::upsample_nearest2d": 3,
    "aten::avg_pool2d": 3,
    "aten::batch_norm": 32,
    "aten::cat": 16,
}


def costs_of(engines: frozenset[str]) -> Costs:
    """The slowest engine's costs. qnnpack counts only alone, as x86 CPUs do not use it unless told to."""
    paths = [qnnpack_slow_path] if engines == {"qnnpack"} else []
    paths += [fbgemm_slow_path] if "fbgemm" in engines else []
    paths += [onednn_slow_path] if "onednn" in engines else []
    return Costs(slow_path=lambda conv: max(path(conv) for path in paths), fewest_channels=_MIN_CHANNELS)


def fbgemm_slow_path(conv: Convolution) -> float:
    # Without a direct kernel, fbgemm gathers each window: by rows, or tap by tap if there are groups.
    if _has_direct_fbgemm_kernel(conv):
        return 0.0
    if conv.groups == 1:
        return 0.025 * conv.pixels * conv.taps / conv.windows[-1].size
    return 0.013 * conv.pixels * conv.groups * (1 + conv.taps)


def _has_direct_fbgemm_kernel(conv: Convolution) -> bool:
    window = conv.windows[0]
    is_regular = len(conv.windows) > 1 and len(set(conv.windows)) == 1
    if not is_regular or window.dilation > 1 or window.stride > 2 or window.padding != window.size // 2:
        return False
    if conv.inputs == 1:
        return conv.outputs <= 2 and conv.groups % 8 == 0 and window.size in (3, 5, 7)
    is_narrow = conv.inputs == conv.outputs and conv.inputs in (2, 4, 8, 16)
    return is_narrow and window.size == 3 and len(conv.windows) == 2


def onednn_slow_path(conv: Convolution) -> float:
    # Groups of other sizes fall to oneDNN's reference kernel.
    # A channel multiplier is run as a plain depthwise convolution.
    if conv.groups == 1 or (conv.inputs == 1 and len(conv.windows) < 3):
        return 0.0
    return conv.multiply_adds / 80 if conv.inputs % 4 or conv.outputs % 4 else 0.0


def qnnpack_slow_path(conv: Convolution) -> float:
    # Other than its two depthwise kernels, qnnpack runs a small GEMM for each group.
    if conv.groups == 1 or (conv.is_depthwise and conv.taps in (9, 25)):
        return 0.0
    return conv.pixels * conv.groups * (0.006 + 0.0014 * conv.taps)
