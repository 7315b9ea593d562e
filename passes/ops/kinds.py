"""Families of float ops, by what they do to a tensor's rank, dtype and layout."""


def aten(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


def functional(kind: str) -> str:
    """``aten::relu`` for ``aten::relu_``."""
    return kind[:-1] if kind.endswith("_") and not kind.endswith("__") else kind


CONVOLUTIONS = aten("conv1d conv2d conv3d")
TRANSPOSED_CONVOLUTIONS = aten("conv_transpose1d conv_transpose2d conv_transpose3d")
WEIGHTED = CONVOLUTIONS | TRANSPOSED_CONVOLUTIONS | aten("linear embedding")
MAX_POOLS = aten("max_pool1d max_pool2d max_pool3d")
AVERAGE_POOLS = aten("avg_pool1d avg_pool2d avg_pool3d")
ADAPTIVE_POOLS = aten("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d")
POOLS = MAX_POOLS | AVERAGE_POOLS | ADAPTIVE_POOLS
UPSAMPLES = aten(
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d "
    "upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d"
)
NORMS = aten("batch_norm layer_norm group_norm instance_norm")
ACTIVATIONS = aten(
    "relu relu6 hardtanh clamp leaky_relu elu hardswish hardsigmoid sigmoid tanh silu gelu mish softmax"
)
BROADCASTING = aten("add sub mul div")
VIEWS = aten(
    "view reshape flatten unflatten transpose permute t squeeze unsqueeze slice select narrow expand"
)

SPATIAL = CONVOLUTIONS | TRANSPOSED_CONVOLUTIONS | POOLS | UPSAMPLES
_COPIES = aten("contiguous clone detach pad dropout")

KEEPS_RANK = (
    SPATIAL | NORMS | (ACTIVATIONS - aten("clamp")) | _COPIES
    | aten("transpose slice narrow to quantize_per_tensor dequantize __interpolate")
)  # fmt: skip
KEEPS_DTYPE = POOLS | UPSAMPLES | NORMS | VIEWS | _COPIES | aten("relu")

# A float op of these gives channels-last output for channels-last input, and only then.
KEEPS_LAYOUT = (
    SPATIAL | ACTIVATIONS | BROADCASTING | aten("batch_norm group_norm cat clone detach pad to")
    | aten("quantize_per_tensor dequantize")
)  # fmt: skip
