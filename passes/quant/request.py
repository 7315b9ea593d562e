"""What is asked of one op: first by the user's configuration, and then by the passes that refine it."""

from dataclasses import dataclass, replace
from enum import Enum

import torch

from ..reasons import NO_REASON, Reason
from . import observer_traits
from .formats import AFFINE_INT4, AFFINE_INT8, FLOAT16, INT8, WeightFormat
from .precision import Precision, Scheme
from .rotation import Rotation

# The formats that a kernel takes unless it lists its own. A request gets the first unless it names one.
USUAL_FORMATS = {
    Scheme.STATIC: (INT8, AFFINE_INT8),
    Scheme.DYNAMIC: (INT8, AFFINE_INT8),
    Scheme.FLOAT16: (FLOAT16,),
    Scheme.WEIGHT_ONLY: (AFFINE_INT8, AFFINE_INT4),
}


def weight_only_format(bits: int) -> WeightFormat | None:
    """The format that a request names for an embedding of this bit width. 8 bits need none."""
    return None if bits == 8 else WeightFormat(bits, symmetric=False)


class Origin(Enum):
    """Who chose a request's precision, and so what the compiler may still change."""

    AUTOMATIC = "automatic"
    """Nobody has yet, so the compiler may pick another."""
    RULE = "rule"
    """A rule fixes it. The compiler still picks the scales."""
    FLOAT_RULE = "float-rule"
    """A rule or repair keeps it in float, where it may still run on one of the target's float kernels."""
    QCONFIG = "qconfig"
    """The user's observers or training give it. It is carried out as given, with no accuracy passes."""


@dataclass(frozen=True)
class Request:
    """The planner grants a request if the target has a kernel for it.

    Attributes:
        activation: A scripted observer, which is copied for each tensor that it observes.
        weight: The observer of the weight. Without one, the compiler picks the weight's scales.
        reduce_range: A dynamic op uses only 7 bits of its input.
        weight_format: Without one, the weights get the usual format of the scheme.
        float_output: Why the op's result must not be quantized, if it must not.
        rescaled: The op's channels were equalized or smoothed.
        rotation: The rotation that smoothing chose for a rotated op.
    """

    precision: Precision
    activation: torch.jit.ScriptModule | None = None
    weight: torch.jit.ScriptModule | None = None
    reduce_range: bool = False
    weight_format: WeightFormat | None = None
    origin: Origin = Origin.AUTOMATIC
    reason: Reason = NO_REASON
    float_output: Reason = NO_REASON
    rescaled: bool = False
    rotation: Rotation | None = None

    def at(self, precision: Precision, reason: Reason | None = None) -> "Request":
        """This request at another precision, with a new reason if one is given."""
        return replace(self, precision=precision, reason=self.reason if reason is None else reason)

    @property
    def scheme(self) -> Scheme:
        return self.precision.scheme

    @property
    def format(self) -> WeightFormat | None:
        """The format of the op's weights, or None if they stay as they are."""
        if self.scheme is Scheme.FLOAT:
            return None
        if self.scheme is Scheme.FLOAT16:
            return FLOAT16
        if self.weight_format is not None:
            return self.weight_format
        return AFFINE_INT8 if self.may_have_zero_points else USUAL_FORMATS[self.scheme][0]

    @property
    def may_have_zero_points(self) -> bool:
        """Whether a weight observer gives the qparams, and does not say that its zero points are 0."""
        if self.weight is None:
            return False
        return not (observer_traits.is_signed(self.weight) and observer_traits.is_symmetric(self.weight))

    @property
    def bits(self) -> int:
        """The width that is asked for integer weights."""
        return 8 if self.weight_format is None else self.weight_format.bits

    @property
    def from_qconfig(self) -> bool:
        return self.origin is Origin.QCONFIG

    @property
    def is_automatic(self) -> bool:
        return self.origin is Origin.AUTOMATIC

    @property
    def is_left_alone(self) -> bool:
        """Whether the user has asked that the op stay exactly as it is."""
        return self.origin is Origin.RULE and self.precision is Precision.FLOAT


IN_FLOAT = Request(Precision.FLOAT)
