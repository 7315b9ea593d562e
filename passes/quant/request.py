"""What the user asks for one op."""

from dataclasses import dataclass
from enum import Enum

import torch


class Scheme(str, Enum):
    STATIC = "static"
    DYNAMIC = "dynamic"
    FLOAT16 = "float16"
    WEIGHT_ONLY = "weight-only"
    FLOAT = "float"

    def __str__(self) -> str:
        return self.value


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
    ``per_row`` are for dynamic ops, ``bits`` is for embeddings, and ``reason`` goes into the plan.
    """

    scheme: Scheme
    activation: torch.jit.ScriptModule | None = None
    weight: torch.jit.ScriptModule | None = None
    reduce_range: bool = False
    per_row: bool = False
    bits: int = 8
    origin: Origin = Origin.AUTOMATIC
    reason: str = ""

    @property
    def literal(self) -> bool:
        return self.origin is Origin.QCONFIG

    @property
    def pinned(self) -> bool:
        return self.origin in (Origin.COMPILER, Origin.RULE)

    @property
    def is_automatic(self) -> bool:
        return self.origin is Origin.AUTOMATIC
