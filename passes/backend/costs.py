"""How long a target's kernels take, as far as the cost model needs to know.

Times are microseconds on one AVX2 core. They need only be right to a factor of two, as most layers gain
or lose by far more. What matters is which shapes fall off a library's fast paths.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ..ir import Node
from ..ops import geometry
from ..ops.geometry import Window
from ..quant.statistics import OpShapes


@dataclass(frozen=True)
class Convolution:
    """One call of a convolution. ``inputs`` and ``outputs`` count the channels of one group."""

    windows: Sequence[Window]
    groups: int
    inputs: int
    outputs: int
    pixels: int

    @classmethod
    def of(cls, node: Node, shapes: OpShapes) -> Convolution:
        outputs, inputs = node.const("weight").shape[:2]
        groups = node.const("groups")
        return cls(geometry.windows(node), groups, inputs, outputs // groups, shapes.elements // outputs)

    @property
    def taps(self) -> int:
        return math.prod(window.size for window in self.windows)

    @property
    def multiply_adds(self) -> int:
        return self.pixels * self.groups * self.inputs * self.outputs * self.taps

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.inputs == self.outputs == 1


@dataclass(frozen=True)
class Grouping:
    """How large the groups are in which a batch is run.

    A group's largest tensor has at most ``row_bytes`` in a network of linear layers, and ``image_bytes`` in
    one of convolutions. One more trip through a network takes as long as ``spare_rows`` more positions.
    """

    row_bytes: int
    image_bytes: int
    spare_rows: int


@dataclass(frozen=True)
class Costs:
    """``slow_path`` is what a convolution takes beyond its arithmetic. An op of a kind in
    ``fewest_channels`` is slower than float on an image with fewer channels. ``sample_ranges`` is the
    fixed time of finding a convolution's ranges, for each sample in a kernel that ``takes_one_sample``.
    ``float_depthwise`` is the time of the target's own kernel for such a layer, if it has one.
    Without a ``grouping``, a target computes every row of a batch, all at once."""

    multiply_adds_per_microsecond: float = 80e3
    dynamic_call: float = 20.0
    row_ranges: float = 45.0
    slow_path: Callable[[Convolution], float] = lambda conv: 0.0
    fewest_channels: Mapping[str, int] = field(default_factory=dict)
    conversion_call: float = 10.0
    conversions_per_microsecond: float = 1.8e3
    outputs_per_microsecond: float = 2.2e3
    sample_ranges: float = 60.0
    takes_one_sample: bool = False
    float_depthwise: Callable[[Convolution], float] | None = None
    grouping: Grouping | None = None

    def to_convert(self, elements: int) -> float:
        """The time to quantize or dequantize a tensor."""
        return self.conversion_call + elements / self.conversions_per_microsecond

    def to_quantize_samples(self, shapes: OpShapes) -> float:
        """The time to quantize each of a convolution's samples by its own range, and rescale the result."""
        inputs = math.prod(shapes.input_shape)
        if self.takes_one_sample:
            return (
                self.sample_ranges * math.prod(shapes.shape[:1])
                + 2 * inputs / self.conversions_per_microsecond
            )
        return self.sample_ranges + (inputs + shapes.elements / 2) / self.conversions_per_microsecond
