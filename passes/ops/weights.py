"""The channels of a layer's constant weight, whichever way the op lays them out."""

import torch

from ..ir import Node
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
