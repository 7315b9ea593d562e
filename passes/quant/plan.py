"""The plan: what happens to each op, and why. Plain data, which every later pass reads."""

from __future__ import annotations

from dataclasses import dataclass, field

from .formats import WeightFormat
from .qparams import QParams
from .request import Scheme

# Stored plans tell a merged layer by this reason, which ends in the other layer's name.
MERGED_INTO = "it is computed as a part of "


@dataclass
class Decision:
    """One op, or a group of ops that become one kernel: this one and those named in ``fused``.

    ``inputs`` and ``output`` are keys of ``Plan.sites``. A static op with no ``output`` gives floats.
    ``reason`` says why the op did not get the scheme that was asked for. ``macs`` is the number of
    multiply-adds in one call, which is 0 without calibration. A ``rescaled`` layer's channels were
    equalized or smoothed, so its ranges and weights are not the float model's. ``members`` are the ops
    that a composite op has replaced. With ``has_float_kernel`` the target runs an op that stays in float.
    An op with no rounded weights has no ``weight_format``. A ``rotated`` one's weight and input rows are
    rounded in a Hadamard basis, and if it is ``rescaled`` too, that basis smooths them first.
    """

    name: str
    kind: str
    path: str
    method: str
    scheme: Scheme = Scheme.FLOAT
    reason: str = ""
    fused: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    output: str | None = None
    kernel: str = ""
    macs: int = 0
    weight_bytes: int = 0
    per_row: bool = False
    rescaled: bool = False
    members: list[str] = field(default_factory=list)
    has_float_kernel: bool = False
    weight_format: WeightFormat | None = None
    rotated: bool = False

    @property
    def last(self) -> str:
        """The op whose result is the group's."""
        return self.fused[-1] if self.fused else self.name

    @property
    def merged_into(self) -> str | None:
        """The layer that computes this one's result along with its own, if there is one."""
        return self.reason.removeprefix(MERGED_INTO) if self.reason.startswith(MERGED_INTO) else None


@dataclass
class Site:
    """A tensor that is held in 8 bits, and the float dtype that it had."""

    qparams: QParams
    dtype: str = "float32"


@dataclass
class Plan:
    """``oldest_torch`` is the first version that has the target's kernels, if that is known.

    ``libraries`` holds the version of each kernel library that the lowered graph needs, by name.
    ``repair`` says what was eased to make the outputs sound, if anything, and at what cost.
    ``other_weight_bytes`` are those of float weights that no layer has as its own, such as stacked experts.
    """

    target: str = ""
    decisions: dict[str, Decision] = field(default_factory=dict)
    sites: dict[str, Site] = field(default_factory=dict)
    oldest_torch: str = ""
    libraries: dict[str, int] = field(default_factory=dict)
    repair: str = ""
    other_weight_bytes: int = 0

    def __str__(self) -> str:
        width = max(map(len, self.decisions), default=0)
        return "\n".join(
            f"{d.name:{width}}  {d.scheme}{''.join(f' + {name}' for name in d.fused + d.members)}"
            + (f" ({d.reason})" if d.reason else "")
            for d in self.decisions.values()
        )

    def quantized(self) -> list[Decision]:
        return [d for d in self.decisions.values() if d.scheme is not Scheme.FLOAT]

    def with_float_kernels(self) -> list[Decision]:
        return [d for d in self.decisions.values() if d.has_float_kernel]

    def quantized_share(self, measure: str) -> float | None:
        """The share of ``macs`` or of ``weight_bytes`` that is not left in float."""
        total = sum(getattr(d, measure) for d in self.decisions.values())
        total += self.other_weight_bytes if measure == "weight_bytes" else 0
        return sum(getattr(d, measure) for d in self.quantized()) / total if total else None
