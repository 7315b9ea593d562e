"""Layers, and the channels of their constant weights, whichever way an op lays them out."""

import torch

from ..ir import Node, Value
from ..quant.precision import Scheme
from . import geometry, kinds, table
from .traits import Trait

_MAX_DISTANCE = 8


def is_plain_layer(node: Node) -> bool:
    """Whether the op is a layer whose weight is (outputs, inputs per group, *kernel) as it stands."""
    return table.has(node, Trait.LAYER) and node.kind not in kinds.TRANSPOSED_CONVOLUTIONS


def is_linear(node: Node) -> bool:
    """Whether the op is a layer that works on the last axis alone."""
    return table.has(node, Trait.LAYER) and not geometry.spatial_axes(node)


def is_dynamic_linear(node: Node) -> bool:
    """Whether the op is a linear layer that can take its input's range at run time."""
    return is_linear(node) and Scheme.DYNAMIC in table.describe(node).schemes


def by_output_channel(layer: Node, like_weight: torch.Tensor | None = None) -> torch.Tensor:
    """The weight, or a tensor that is laid out like it, as (outputs, inputs per group, *kernel)."""
    weight: torch.Tensor = (layer.const("weight") if like_weight is None else like_weight).detach()
    is_transposed = layer.kind in kinds.TRANSPOSED_CONVOLUTIONS
    return untransposed(weight, geometry.groups(layer)) if is_transposed else weight


def untransposed(weight: torch.Tensor, groups: int) -> torch.Tensor:
    return torch.unflatten(weight, 0, (groups, -1)).transpose(1, 2).flatten(0, 1)


def scale_output_channels(layer: Node, gain: torch.Tensor) -> torch.Tensor:
    """The weight, in the op's own layout, with each output channel multiplied by its gain."""
    weight: torch.Tensor = layer.const("weight").detach()
    if layer.kind not in kinds.TRANSPOSED_CONVOLUTIONS:
        return weight * gain.view(-1, *[1] * (weight.dim() - 1))
    groups = layer.const("groups")
    grouped = torch.unflatten(weight, 0, (groups, -1)) * gain.view(groups, 1, -1, *[1] * (weight.dim() - 2))
    return grouped.flatten(0, 1)


def layer_axis(node: Node) -> int | None:
    """The axis, from the end, of a layer's input and output channels."""
    return -1 - geometry.spatial_axes(node) if table.has(node, Trait.LAYER) else None


def channel_axis(value: Value) -> int | None:
    """The axis of a tensor's channels, going by the nearest layer that it comes from."""
    for _ in range(_MAX_DISTANCE):
        node = value.node
        if table.has(node, Trait.LAYER):
            return layer_axis(node)
        if not table.has(node, Trait.KEEPS_LAYOUT) or not node.inputs[0].is_tensor:
            return None
        from_layers = (operand for operand in node.inputs if table.has(operand.node, Trait.LAYER))
        value = next(from_layers, node.inputs[0])
    return None
