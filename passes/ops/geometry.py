"""Where the windows of a convolution or a pooling op lie, for any size of input."""

from dataclasses import dataclass

import torch

from ..ir import Node, constant
from . import kinds

# The end that a trace gives a slice that has none.
NO_END = 2**63 - 1


@dataclass(frozen=True)
class Window:
    """How an op slides along one axis. ``size`` counts its taps."""

    size: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        """The number of positions from the first tap to the last."""
        return self.dilation * (self.size - 1) + 1

    @property
    def least_input(self) -> int:
        """The shortest input that holds one window, once it is padded."""
        return max(self.span - 2 * self.padding, 1)

    @property
    def can_miss_input(self) -> bool:
        """Whether, for some input, all the taps of a window lie in the padding."""
        if self.padding >= self.span:
            return True
        # A dilated window may also step over an input that is only just long enough for it.
        return any(
            start % self.dilation >= max(start + self.span - self.padding, 1)
            for start in range(-self.padding, 0, self.stride)
        )


def spatial_axes(node: Node) -> int:
    """2 for ``aten::conv2d``, and so on. 0 for an op whose name gives none, such as ``aten::linear``."""
    digit, letter = node.kind[-2], node.kind[-1]
    return int(digit) if digit.isdigit() and letter == "d" else 0


def for_each_axis(values: list[int], axes: int) -> list[int]:
    """A number for each axis, from a setting that may give one for all."""
    return values * axes if len(values) == 1 else values


def per_axis(node: Node, name: str) -> list[int]:
    """A constant setting with a number for each spatial axis, though the op may give one for all."""
    return for_each_axis(node.const(name), spatial_axes(node))


def groups(layer: Node) -> int:
    """The number of a layer's groups, which must be a constant. A linear layer has one."""
    return int(layer.const("groups")) if layer.has_arg("groups") else 1


def weight_shape(layer: Node) -> list[int] | None:
    """The shape of a constant weight, whether it is quantized or not."""
    weight = layer.arg("weight")
    if conversion := weight.made_by("aten::dequantize", "aten::to"):
        weight = conversion.inputs[0]
    data = constant(weight, None)
    return list(data.shape) if isinstance(data, torch.Tensor) else None


def _known_weight_shape(layer: Node) -> list[int]:
    shape = weight_shape(layer)
    assert shape is not None
    return shape


def windows(node: Node) -> list[Window]:
    """The window on each axis of a convolution, or of a max or average pool, with constant settings."""
    sizes = per_axis(node, "kernel_size") if node.kind in kinds.POOLS else _known_weight_shape(node)[2:]
    strides = per_axis(node, "stride") or sizes
    dilations = per_axis(node, "dilation") if node.has_arg("dilation") else [1] * len(sizes)
    return [Window(*axis) for axis in zip(sizes, strides, per_axis(node, "padding"), dilations, strict=True)]


def can_miss_input(node: Node) -> bool:
    """Whether a window can lie wholly in the padding, which oneDNN's convolution gets wrong."""
    return any(window.can_miss_input for window in windows(node))


def is_depthwise(conv: Node) -> bool:
    return groups(conv) > 1 and _known_weight_shape(conv)[1] == 1


def has_channel_multiplier(conv: Node) -> bool:
    """Whether a convolution is depthwise with several outputs for each input channel.

    oneDNN gets those wrong on small inputs.
    """
    return is_depthwise(conv) and _known_weight_shape(conv)[0] > groups(conv)
