"""The plan: what happens to each op, and why. Plain data, which every later pass reads."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..reasons import NO_REASON, Reason
from .formats import WeightFormat
from .precision import Precision, Scheme
from .qparams import QParams

MERGED = "it is computed as a part of {op}"


@dataclass
class Decision:
    """How one op runs, together with the ops of its epilogue.

    Attributes:
        reason: Why the op has no lower precision, or no kernel.
        fused: The ops that the same kernel applies to the op's result.
        members: The ops that a composite op has replaced.
        merged_into: The layer that computes this one's result along with its own.
        inputs: The keys in ``Plan.tensors`` of its quantized operands.
        output: The key of its quantized result, or None if it gives floats.
        kernel: The kernel's name, once the op is lowered.
        has_float_kernel: The op stays in float, and the target has a kernel for that.
        macs: The multiply-adds in one call, which are 0 without calibration.
        weight_bytes: The size of its weights in float.
        rescaled: Its channels were equalized or smoothed, so its weights are not the float model's.
    """

    name: str
    kind: str
    path: str
    method: str
    precision: Precision = Precision.FLOAT
    weight_format: WeightFormat | None = None
    reason: Reason = NO_REASON
    fused: list[str] = field(default_factory=list)
    members: list[str] = field(default_factory=list)
    merged_into: str | None = None
    inputs: list[str] = field(default_factory=list)
    output: str | None = None
    kernel: str = ""
    has_float_kernel: bool = False
    macs: int = 0
    weight_bytes: int = 0
    rescaled: bool = False

    @property
    def scheme(self) -> Scheme:
        return self.precision.scheme

    @property
    def ops(self) -> list[str]:
        return [self.name, *self.fused]

    @property
    def last(self) -> str:
        """The op whose result the kernel gives."""
        return self.ops[-1]


@dataclass
class Group:
    """The decisions of several ops, by name, that run as one kernel of the target's ``block``.

    ``operands`` gives the ``operand_key`` of each value that the block's pattern has named.
    """

    block: str
    members: list[str]
    operands: dict[str, str]


@dataclass
class QuantizedTensor:
    """A tensor that is held in 8 bits, and the float dtype that it had."""

    qparams: QParams
    dtype: str = "float32"


@dataclass
class Plan:
    """``oldest_torch`` is the first version that has the target's kernels, if that is known.

    ``libraries`` holds the version of each kernel library that the lowered graph needs, by name.
    ``repair`` says which layers got a higher precision to bring the outputs within tolerance, and the cost.
    ``other_weight_bytes`` are those of float weights that belong to no layer.
    ``batching`` says which rows are left out and how batches are split, or why they are not.
    """

    target: str = ""
    decisions: dict[str, Decision] = field(default_factory=dict)
    tensors: dict[str, QuantizedTensor] = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)
    oldest_torch: str = ""
    libraries: dict[str, int] = field(default_factory=dict)
    repair: str = ""
    other_weight_bytes: int = 0
    batching: list[str] = field(default_factory=list)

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
