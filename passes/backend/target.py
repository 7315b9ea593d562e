"""Targets and their kernels: data that says which ops can run, under which conditions, and how."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from ..ir import Builder, Node, Value
from ..ops import geometry, table
from ..quant.formats import WeightFormat
from ..quant.precision import Precision, Scheme
from ..quant.qparams import QParams
from ..quant.request import USUAL_FORMATS, Request
from ..quant.statistics import OpShapes
from ..quant.weight_limits import Pairing, WeightLimits
from .costs import Costs
from .deployment import Version
from .fusions import FusedBlock, Tail
from .library import Library
from .match import Match

if TYPE_CHECKING:
    from ..program import Program


@dataclass(frozen=True)
class Candidate:
    """An op that the planner offers to a kernel. ``tail`` holds the ops of its epilogue, and
    ``last_shapes`` has the calibration shapes of the group's last op."""

    node: Node
    request: Request
    tail: Sequence[Node] = ()
    inputs: Sequence[QParams] = ()
    output: QParams | None = None
    rank: int | None = None
    shapes: OpShapes | None = None
    last_shapes: OpShapes | None = None


@dataclass(frozen=True)
class Trap:
    """An unsupported case: a condition under which a kernel is wrong, crashes or refuses."""

    reason: str
    applies: Callable[[Candidate], bool]


MISSES_INPUT = Trap("a window can lie wholly in the padding", lambda op: geometry.can_miss_input(op.node))

Conversion = Callable[[Builder, Value, QParams], Value]
Emitter = Callable[[Match], Value | Sequence[Value]]


@dataclass(frozen=True)
class Kernel:
    """One way to run one op definition.

    Attributes:
        label: Its name in the docs and in reports.
        tails: The epilogues that it can apply before it quantizes its result, the longest first.
        float_tails: Those that it can apply if it gives floats.
        float_output: It can give floats where nothing quantized follows.
        channel_scales: A weight may have a scale for each output channel.
        formats: Those of the weights that it takes, by default the usual ones of its scheme.
        pairing: Which two weights of a layer it adds up in 16 bits.
        mixes_operands: It can give floats from several operands, and add a layer's own input to its result.
        incidental: Its input is never quantized for its sake. In float, it is used only on a quantized
            operand, or with ``float_output`` also after a float layer's kernel or before a static op.
        takes_rows: It works under any Hadamard rotation. If it is dynamic, it quantizes each row of its input
            by the row's largest magnitude, and is quick enough to stand in for a static kernel.
        gives_levels: It is dynamic, but can apply ``tails`` and quantize its result to fixed qparams.
        has_winograd: It also takes the convolutions at ``Precision.WINOGRAD``.
    """

    label: str
    emit: Emitter
    traps: Sequence[Trap] = ()
    tails: Sequence[Tail] = ()
    float_output: bool = False
    channel_scales: bool = True
    formats: Sequence[WeightFormat] = ()
    pairing: Callable[[Node], Pairing] = lambda layer: Pairing.STOCK
    mixes_operands: bool = False
    incidental: bool = False
    takes_rows: bool = False
    float_tails: Sequence[Tail] = ()
    gives_levels: bool = False
    has_winograd: bool = False

    def refusal(self, op: Candidate) -> str | None:
        """The reason of the first unsupported case that applies."""
        return next((trap.reason for trap in self.traps if trap.applies(op)), None)

    def with_fusion(self, tail: tuple[str, ...], emit: Emitter, traps: Sequence[Trap] = ()) -> Kernel:
        """A kernel that uses ``emit`` for the epilogue ``tail``, unless one of ``traps`` applies."""

        def is_ours(followers: Sequence[Node]) -> bool:
            return tuple(table.describe(node).name for node in followers) == tail

        def when_fused(trap: Trap) -> Trap:
            return Trap(trap.reason, lambda op: is_ours(op.tail) and trap.applies(op))

        longer = [each for each in self.tails if isinstance(each, tuple) and len(each) > len(tail)]
        return replace(
            self,
            emit=lambda match: emit(match) if is_ours(match.tail) else self.emit(match),
            traps=[*self.traps, *map(when_fused, traps)],
            tails=[*longer, tail, *(each for each in self.tails if each not in longer)],
        )


@dataclass
class Target:
    """A set of kernels, with all that the compiler must know to use them.

    Attributes:
        engine: The torch engine that packs the weights, or None for the active one.
        symmetric_weights: Its kernels take no weight zero point but 0.
        saturates: It may run where pairs of products are summed in 16 bits.
        lowers: False leaves the reference graph as it is.
        external: It does not lower, but its kernels are those of the runtime that its result is exported to.
        call_time: A static layer's fixed cost in microseconds. ``costs`` has the others.
        conversions: Its quantize and dequantize, if it does not hold quantized values in quint8 tensors.
        before_planning: Passes that reshape the float graph to suit the kernels.
        after_lowering: Passes that tidy up.
        oldest_torch: The first version that can run its kernels.
        quantized_dtypes: Its kernels use quint8 or qint8.
        namespaces: Those of its own ops, whose schemas must declare all that they write or alias.
        library: What registers those ops, unless torch has them.
        bounds_pairs: Weights are quantized so that they could not saturate, even if this target does not.
            That costs up to a bit, and keeps a result right under another engine or in ONNX.
        keeps_levels: Whether a result is to be quantized even if only float ops read it.
        simulates_in_float: Not even its reference graph holds quint8 or qint8 tensors.
        blocks: The groups of several planned ops that it runs as one kernel.
    """

    name: str
    kernels: Mapping[tuple[str, Scheme], Kernel]
    engine: str | None = None
    symmetric_weights: bool = False
    saturates: bool = True
    lowers: bool = True
    call_time: float = 30.0
    conversions: tuple[Conversion, Conversion] | None = None
    before_planning: list[Callable[[Program], bool]] = field(default_factory=list)
    after_lowering: list[Callable[[Program], bool]] = field(default_factory=list)
    costs: Costs = field(default_factory=Costs)
    oldest_torch: Version = (2, 1)
    quantized_dtypes: bool = True
    namespaces: tuple[str, ...] = ()
    library: Library | None = None
    bounds_pairs: bool = True
    keeps_levels: Callable[[Value], bool] = lambda result: False
    simulates_in_float: bool = False
    blocks: list[FusedBlock] = field(default_factory=list)
    external: bool = False

    @property
    def has_kernels(self) -> bool:
        """Whether real kernels limit the plan. Without them any weights, ranges and float results do."""
        return self.lowers or self.external

    def takes_rows(self, op_def: str, scheme: Scheme) -> bool:
        kernel = self.kernels.get((op_def, scheme))
        return kernel is not None and kernel.takes_rows

    def format_with(self, bits: int, op_def: str, scheme: Scheme) -> WeightFormat | None:
        """The first format of this width that a kernel lists."""
        kernel = self.kernels.get((op_def, scheme))
        return next((each for each in kernel.formats if each.bits == bits), None) if kernel else None

    def adapted(self, op_def: str, request: Request) -> Request:
        """The request as a kernel with ``takes_rows`` will carry it out. Any other takes it as it is."""
        if not self.takes_rows(op_def, request.scheme):
            return request
        if request.scheme is Scheme.DYNAMIC:
            precision = Precision.ROTATED if request.precision.is_rotated else Precision.PER_ROW
            return replace(request, precision=precision, reduce_range=False)
        return replace(
            request, weight=None, weight_format=self.format_with(request.bits, op_def, request.scheme)
        )

    def format_refusal(self, op_def: str, request: Request) -> str | None:
        """Why the kernel for an op cannot take the weights asked for. A reference graph takes any."""
        wanted, scheme = self.adapted(op_def, request).format, request.scheme
        if wanted is None or not self.has_kernels:
            return None
        if wanted in (self.kernels[op_def, scheme].formats or USUAL_FORMATS[scheme]):
            return None
        return f"the {self.name} target has no {scheme} kernel for {wanted}"

    def weight_limits(self, op_def: str, scheme: Scheme, layer: Node | None = None) -> WeightLimits:
        """What the kernel for an op definition asks of its weights, or of those of one ``layer``."""
        kernel = self.kernels.get((op_def, scheme))
        return WeightLimits(
            bounds_pairs=self.bounds_pairs or self.saturates,
            saturates=self.saturates,
            symmetric=self.symmetric_weights,
            channel_scales=kernel is None or kernel.channel_scales,
            pairing=kernel.pairing(layer) if kernel and layer else Pairing.STOCK,
        )
