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


@dataclass(frozen=True)
class Request:
    """``activation`` and ``weight`` are scripted observers, copied for each tensor that they watch.

    A request with a ``weight`` observer is literal: it is carried out as a qconfig would be, with
    no tricks. Without one the compiler picks weight scales, and skips what would gain nothing.
    It may also choose another scheme, unless the request is ``pinned``. ``reduce_range`` and
    ``per_row`` are for dynamic ops, ``bits`` is for embeddings, and ``reason`` goes into the plan.
    """

    scheme: Scheme
    activation: torch.jit.ScriptModule | None = None
    weight: torch.jit.ScriptModule | None = None
    reduce_range: bool = False
    per_row: bool = False
    bits: int = 8
    pinned: bool = False
    reason: str = ""

    @property
    def literal(self) -> bool:
        return self.weight is not None

    @property
    def is_automatic(self) -> bool:
        return not (self.literal or self.pinned)
