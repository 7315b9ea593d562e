"""The target that lowers nothing: float ops between quantize and dequantize."""

from collections.abc import Iterator, Mapping
from typing import NoReturn

from ..ops import table
from ..ops.traits import Trait
from ..quant.formats import SEARCHED_INT4
from ..quant.precision import Scheme
from .match import Match
from .target import Kernel, Target

RELU = (("relu",),)


def not_lowered(match: Match) -> NoReturn:
    raise NotImplementedError("the reference graph is not lowered")


class _KernelsForEveryOp(Mapping[tuple[str, Scheme], Kernel]):
    """A view of the op table, so that ops registered later are covered too."""

    def __getitem__(self, key: tuple[str, Scheme]) -> Kernel:
        name, scheme = key
        takes_relu = scheme is Scheme.STATIC and table.named(name).has(Trait.FUSES_RELU)
        # A reference graph takes any format. This is the one that ``weight_bits=4`` picks.
        formats = [SEARCHED_INT4] if key == ("linear", Scheme.DYNAMIC) else []
        return Kernel("float", not_lowered, tails=RELU if takes_relu else (), formats=formats)

    def __iter__(self) -> Iterator[tuple[str, Scheme]]:
        return ((op_def.name, scheme) for op_def in table.op_defs() for scheme in op_def.schemes)

    def __len__(self) -> int:
        return sum(1 for _ in self)


REFERENCE = Target("reference", _KernelsForEveryOp(), saturates=False, lowers=False)
