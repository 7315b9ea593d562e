"""The target that lowers nothing: float ops between quantize and dequantize."""

from collections.abc import Iterator, Mapping
from typing import NoReturn

from ..ops import table
from ..quant.request import Scheme
from .match import Match
from .target import Kernel, Target

RELU = (("relu",),)
TAKES_RELU = (
    "conv",
    "conv_transpose",
    "linear",
    "add",
    "mul",
    "add_scalar",
    "mul_scalar",
    "cat",
    "batch_norm",
)


def _not_lowered(match: Match) -> NoReturn:
    raise NotImplementedError("the reference graph is not lowered")


class _EveryEntry(Mapping[tuple[str, Scheme], Kernel]):
    """A view of the op table, so that entries registered later are covered too."""

    def __getitem__(self, key: tuple[str, Scheme]) -> Kernel:
        name, scheme = key
        return Kernel(
            "float", _not_lowered, tails=RELU if name in TAKES_RELU and scheme is Scheme.STATIC else ()
        )

    def __iter__(self) -> Iterator[tuple[str, Scheme]]:
        return ((entry.name, scheme) for entry in table.entries() for scheme in entry.schemes)

    def __len__(self) -> int:
        return sum(1 for _ in self)


REFERENCE = Target("reference", _EveryEntry(), saturates=False, lowers=False)
