"""The channels of a layer's constant weight, whichever way the op lays them out."""

import torch

from ..ir import Node, Value
from . import kinds


def by_output_channel(layer: Node) -> torch.Tensor:
    """The weight as (outputs, inputs per group, *kernel)."""
    weight: torch.Tensor = layer.const("weight").detach()
    if layer.kind not in kinds.TRANSPOSED_CONVOLUTIONS:
        return weight
    return torch.unflatten(weight, 0, (layer.const("groups"), -1)).transpose(1, 2).flatten(0, 1)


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
    if node.kind in kinds.CONVOLUTIONS | kinds.TRANSPOSED_CONVOLUTIONS:
        return -1 - int(node.kind[-2])
    return -1 if node.kind == "aten::linear" else None


def channel_axis(value: Value) -> int | None:
    """That of the nearest layer that the value comes from."""
    for _ in range(8):
        if (axis := layer_axis(value.node)) is not None or value.node.kind not in kinds.KEEPS_LAYOUT:
            return axis
        if not value.node.inputs[0].is_tensor:
            return None
        fresh = [v for v in value.node.inputs if layer_axis(v.node) is not None]
        value = next(iter(fresh), value.node.inputs[0])
    return None
