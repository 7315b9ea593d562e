"""The precisions that an op can run at."""

from enum import Enum


class Scheme(str, Enum):
    """The kind of kernel that a precision needs. A target lists its kernels by op and scheme."""

    STATIC = "static"
    DYNAMIC = "dynamic"
    FLOAT16 = "float16"
    WEIGHT_ONLY = "weight-only"
    FLOAT = "float"

    def __str__(self) -> str:
        return self.value


class Precision(str, Enum):
    """How an op's activations are quantized. Rules, reports and stored files use the values as names."""

    STATIC = "static"
    """Scales are fixed by calibration."""
    STATIC_WITH_FALLBACK = "static-with-fallback"
    """As ``STATIC``, but a sample that leaves the calibrated range runs in float."""
    WINOGRAD = "static-winograd"
    """As ``STATIC``, but by Winograd's algorithm, which rounds the input and the weight again."""
    DYNAMIC = "dynamic"
    """The whole input gets one scale at run time."""
    PER_ROW = "dynamic-per-row"
    """Each row of a linear layer's input gets its own scale."""
    ROTATED = "dynamic-rotated"
    """As ``PER_ROW``, after a Hadamard rotation of the rows and the weight."""
    PER_SAMPLE = "dynamic-per-sample"
    """Each sample of a convolution's input gets its own scale."""
    WEIGHT_ONLY = "weight-only"
    """Only the weight, an embedding table, is quantized."""
    WEIGHT_ONLY_ROTATED = "weight-only-rotated"
    """As ``WEIGHT_ONLY``, after a Hadamard rotation of the table."""
    FLOAT16 = "float16"
    """The weight is stored in float16, and the arithmetic is in float32."""
    FLOAT = "float"

    def __str__(self) -> str:
        return self.value

    @property
    def scheme(self) -> Scheme:
        return _SCHEMES.get(self) or Scheme(self.value)

    @property
    def is_per_row(self) -> bool:
        """Whether the op finds a scale for each row or sample, so that no result depends on its batch."""
        return self in (Precision.PER_ROW, Precision.ROTATED, Precision.PER_SAMPLE)

    @property
    def is_rotated(self) -> bool:
        return self in (Precision.ROTATED, Precision.WEIGHT_ONLY_ROTATED)


_SCHEMES = {
    Precision.STATIC_WITH_FALLBACK: Scheme.STATIC,
    Precision.WINOGRAD: Scheme.STATIC,
    Precision.PER_ROW: Scheme.DYNAMIC,
    Precision.ROTATED: Scheme.DYNAMIC,
    Precision.PER_SAMPLE: Scheme.DYNAMIC,
    Precision.WEIGHT_ONLY_ROTATED: Scheme.WEIGHT_ONLY,
}
