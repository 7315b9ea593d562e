"""Op names, and the ops that share a signature whatever their number of axes. ``traits`` says what ops do."""


def aten(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


def functional(kind: str) -> str:
    """``aten::relu`` for ``aten::relu_``."""
    return kind[:-1] if kind.endswith("_") and not kind.endswith("__") else kind


CONVOLUTIONS = aten("conv1d conv2d conv3d")
TRANSPOSED_CONVOLUTIONS = aten("conv_transpose1d conv_transpose2d conv_transpose3d")
MAX_POOLS = aten("max_pool1d max_pool2d max_pool3d")
AVERAGE_POOLS = aten("avg_pool1d avg_pool2d avg_pool3d")
ADAPTIVE_POOLS = aten("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d")
POOLS = MAX_POOLS | AVERAGE_POOLS | ADAPTIVE_POOLS
