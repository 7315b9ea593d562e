"""How a weight is stored, apart from how the activations that meet it are treated."""

from dataclasses import dataclass

from ..errors import ConfigError


@dataclass(frozen=True)
class WeightFormat:
    """Integers of up to 8 ``bits``, or floats of 16.

    Each ``group_size`` neighbours in a row, which is all that one output channel reads, share a scale.
    With None a scale covers a whole row at least. A ``symmetric`` format has no zero points. A ``searched``
    one has scales and zero points in bfloat16, which are searched for and need not be whole.
    """

    bits: int = 8
    group_size: int | None = None
    symmetric: bool = True
    searched: bool = False

    def __post_init__(self) -> None:
        if type(self.bits) is not int or not (2 <= self.bits <= 8 or self.bits == 16):
            raise ConfigError(f"A weight has 2 to 8 bits, or 16 as a float; got {self.bits!r}.")
        if self.group_size is not None and (type(self.group_size) is not int or self.group_size < 1):
            raise ConfigError(f"group_size is a positive integer or None; got {self.group_size!r}.")
        if self.is_float and (self.group_size is not None or not self.symmetric):
            raise ConfigError("float16 weights have neither groups nor zero points.")
        if self.searched and self.symmetric:
            raise ConfigError("Searched weights have zero points, so they need symmetric=False.")

    def __str__(self) -> str:
        if self.is_float:
            return "float16 weights"
        groups = f" in groups of {self.group_size}" if self.group_size else ""
        zero_points = "" if self.symmetric or self.searched else " with zero points"
        return f"{self.bits}-bit weights{groups}{zero_points}"

    @property
    def is_float(self) -> bool:
        return self.bits == 16


INT8 = WeightFormat(8)
AFFINE_INT8 = WeightFormat(8, symmetric=False)
AFFINE_INT4 = WeightFormat(4, symmetric=False)
SEARCHED_INT4 = WeightFormat(4, 32, symmetric=False, searched=True)
FLOAT16 = WeightFormat(16)
