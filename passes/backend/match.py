"""What an emitter is given: one planned group, as it stands in the reference graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch

from ..ir import Builder, Node, Value
from ..ops import composite_table
from ..ops.inference import Features
from ..quant.qparams import QParams
from ..quant.request import Request
from ..quant.statistics import OpShapes
from ..quant.weights import Weight
from .packing import Packer

_Weight = TypeVar("_Weight", bound=Weight)


@dataclass(frozen=True)
class Operand:
    """A quantized tensor."""

    value: Value
    qparams: QParams


class BatchAxes:
    """Adds the batch axis that a kernel needs to an unbatched input, and removes it from the result.

    A chain of such kernels keeps the axis throughout, as dead code removal drops the ops between.
    """

    def __init__(self) -> None:
        self._batched: dict[tuple[Value, int], tuple[Value, Value]] = {}

    def apply(self, build: Builder, x: Value, rank: int, kernel: Callable[[Value], Value]) -> Value:
        if (x, rank) in self._batched:
            batched, lacked = self._batched[x, rank]
        else:
            lacked = build.op("aten::lt.int", build.op("aten::dim", x), rank)
            batched = build.choose(lacked, lambda b: b.op("aten::unsqueeze", x, 0), lambda b: x)
        y = kernel(batched)
        result = build.choose(lacked, lambda b: b.op("aten::squeeze.dim", y, 0), lambda b: y)
        self._batched[result, rank] = y, lacked
        return result


@dataclass
class Match:
    """``inputs`` are a static group's operands. Other schemes find float ones on ``node``.

    ``rank`` is that of the first operand, if it is proved, and ``least_rank`` a bound on it.
    ``features`` are its channels or its width, if those are proved. An emitter returns the quantized
    result, or a float one if ``output`` is None. For an embedding, ``tied_bias`` is the bias of a layer with
    the same weight, so that both can use one pack.
    """

    build: Builder
    node: Node
    tail: list[Node]
    inputs: list[Operand]
    output: QParams | None
    weights: list[Weight]
    rank: int | None
    shapes: OpShapes | None
    request: Request
    packer: Packer
    batches: BatchAxes
    least_rank: int = 0
    features: Features | None = None
    tied_bias: torch.Tensor | None = None
    dequantized: Mapping[Node, QParams] = field(default_factory=dict)

    @property
    def x(self) -> Value:
        return self.inputs[0].value

    @property
    def bias(self) -> torch.Tensor | None:
        bias: torch.Tensor | None = self.node.const("bias")
        return bias

    @property
    def output_args(self) -> tuple[float, int]:
        assert self.output is not None
        return self.output.scale, self.output.zero_point

    def unconverted(self, x: Value) -> "Operand | Value":
        """The quantized tensor that a float operand was just dequantized from, or else the operand."""
        is_dequantized = x.made_by("aten::dequantize") and x.node in self.dequantized
        return Operand(x.node.inputs[0], self.dequantized[x.node]) if is_dequantized else x

    def weight(self, form: type[_Weight]) -> _Weight:
        """The layer's only weight, as the class that the kernel's ``formats`` make it."""
        (weight,) = self.weights
        if not isinstance(weight, form):
            raise TypeError(f"{self.node.name} has a {type(weight).__name__}, not a {form.__name__}.")
        return weight

    def on(self, x: Value) -> "Match":
        """This match with another form of its first operand, which has the same qparams."""
        return replace(self, inputs=[replace(self.inputs[0], value=x), *self.inputs[1:]])

    def usual_shape(self, margins: list[int]) -> list[int] | None:
        """A convolution's input shape in calibration, with ``margins`` added on both sides of each axis."""
        shape = self.shapes.input_shape if self.shapes else ()
        if len(shape) != len(margins) + 2 or 0 in shape:
            return None
        # Merged shards may differ in rank, and then the recorded channels are too many.
        batch, _, *sizes = shape
        channels = self.weights[0].shape[1] * self.node.const("groups")
        return [batch, channels, *(size + 2 * margin for size, margin in zip(sizes, margins, strict=True))]

    def repeat(self, node: Node, *operands: Any) -> Node:
        """A copy of one of the group's float ops, on other leading operands."""
        inputs = [*map(self.build.value, operands), *node.inputs[len(operands) :]]
        return self.build.node(node.kind, inputs, [v.type for v in node.outputs], node.signature)

    def batched(self, rank: int, kernel: Callable[[Value], Value], x: Value | None = None) -> Value:
        """``kernel`` on the first operand, or on ``x`` in its place, with a batch axis if it may lack one."""
        x = x or self.x
        return kernel(x) if self.least_rank >= rank else self.batches.apply(self.build, x, rank, kernel)

    def or_fallback(self, is_safe: Value, emit: Callable[["Match"], Value | Sequence[Value]]) -> list[Value]:
        """A float kernel's results for the calls that it takes, and those of torch's ops for the others."""
        branch = self.build.node("prim::If", [is_safe], [value.type for value in self.node.outputs])
        then, otherwise = (Builder(branch.add_block().end, branch) for _ in range(2))
        then.anchor.set_inputs(composite_table.unpacked(then, emit(replace(self, build=then))))
        otherwise.anchor.set_inputs(composite_table.without_kernel(otherwise, self.node))
        return branch.outputs

    def guarded(self, is_safe: Value, emit: Callable[["Match"], Value], contiguous: bool = False) -> Value:
        """An unfused unary op's kernel for the calls that it gets right, and the float op for the others.

        ``contiguous`` is for a float op whose result depends on its input's layout.
        """

        def in_float(build: Builder) -> Value:
            x = build.op("aten::dequantize.self", self.x)
            x = build.op("aten::contiguous", x) if contiguous else x
            y = replace(self, build=build).repeat(self.node, x).output
            return build.op("aten::quantize_per_tensor", y, *self.output_args, torch.quint8)

        return self.build.choose(is_safe, lambda build: emit(replace(self, build=build)), in_float)
