"""What the user asks for one op."""

from dataclasses import dataclass
from enum import Enum

import torch

from . import observer_traits
from .formats import AFFINE_INT4, AFFINE_INT8, FLOAT16, INT8, WeightFormat


class Scheme(str, Enum):
    STATIC = "static"
    DYNAMIC = "dynamic"
    FLOAT16 = "float16"
    WEIGHT_ONLY = "weight-only"
    FLOAT = "float"

    def __str__(self) -> str:
        return self.value


# The formats that a kernel takes unless it lists its own. A request gets the first unless it names one.
USUAL_FORMATS = {
    Scheme.STATIC: (INT8, AFFINE_INT8),
    Scheme.DYNAMIC: (INT8, AFFINE_INT8),
    Scheme.FLOAT16: (FLOAT16,),
    Scheme.WEIGHT_ONLY: (AFFINE_INT8, AFFINE_INT4),
}


def weight_only_format(bits: int) -> WeightFormat | None:
    """What a request names for weight-only levels of this width, which is nothing for the usual one."""
    return None if bits == 8 else WeightFormat(bits, symmetric=False)


class Origin(Enum):
    """Who chose a request's scheme, and so what the compiler may still change."""

    # Nobody yet: the passes that choose schemes may pick another.
    AUTOMATIC = "automatic"
    # A pass or the accuracy budget, for good.
    COMPILER = "compiler"
    # The user, by name. The compiler still picks the scales.
    RULE = "rule"
    # The user's observers, or training. It is carried out as given, with no tricks.
    QCONFIG = "qconfig"


@dataclass(frozen=True)
class Request:
    """``activation`` and ``weight`` are scripted observers, copied for each tensor that they watch.

    Without a ``weight`` observer the compiler picks weight scales. ``reduce_range`` and
    ``per_row`` are for dynamic ops, and ``reason`` goes into the plan. Without a ``weight_format`` the
    weights get the usual one of whichever scheme the op ends up with. ``rotated`` is for a dynamic
    linear layer or a table: see ``rotation``. A convolution takes ``per_row`` to mean a range for each
    sample, unless the request ``spares_convolutions``, as the rules for rows do. A static convolution that
    ``falls_back`` runs in float on the samples that its input's range does not hold.
    """

    scheme: Scheme
    activation: torch.jit.ScriptModule | None = None
    weight: torch.jit.ScriptModule | None = None
    reduce_range: bool = False
    per_row: bool = False
    weight_format: WeightFormat | None = None
    origin: Origin = Origin.AUTOMATIC
    reason: str = ""
    rotated: bool = False
    spares_convolutions: bool = False
    falls_back: bool = False

    def format_under(self, scheme: Scheme) -> WeightFormat | None:
        """The format of the weights if the op runs under ``scheme``, or None where they stay as they are."""
        if scheme is Scheme.FLOAT:
            return None
        if scheme is Scheme.FLOAT16:
            return FLOAT16
        if self.weight_format is not None:
            return self.weight_format
        return AFFINE_INT8 if self.may_have_zero_points else USUAL_FORMATS[scheme][0]

    @property
    def may_have_zero_points(self) -> bool:
        """Whether a weight observer gives the qparams, and does not say that its zero points are 0."""
        if self.weight is None:
            return False
        return not (observer_traits.is_signed(self.weight) and observer_traits.is_symmetric(self.weight))

    @property
    def per_sample(self) -> bool:
        """Whether a convolution may be dynamic, which it is only with a range for each sample."""
        return self.per_row and not self.spares_convolutions

    @property
    def bits(self) -> int:
        """The width that is asked for integer weights."""
        return 8 if self.weight_format is None else self.weight_format.bits

    @property
    def literal(self) -> bool:
        return self.origin is Origin.QCONFIG

    @property
    def pinned(self) -> bool:
        return self.origin in (Origin.COMPILER, Origin.RULE)

    @property
    def is_automatic(self) -> bool:
        return self.origin is Origin.AUTOMATIC
