"""Convolutions by the 8-bit form of Winograd's algorithm, which ``ops/winograd.py`` defines."""

import torch
from torch import Tensor

from ...backend.match import Match
from ...ir import Value, types
from ...ops.winograd import OUTPUT_STEP, transformed
from ...quant.weights import QuantizedWeight
from . import schemas


class WinogradWeights:
    """Saves a layer's plain weights, and transforms and packs them on load. TorchScript compiles it."""

    def __init__(self, state: tuple[Tensor, Tensor, Tensor, int]) -> None:
        self.state = state
        self.packed = packed_products(state[0], state[1], state[2], state[3])

    def __getstate__(self) -> tuple[Tensor, Tensor, Tensor, int]:
        return self.state


def packed_products(levels: Tensor, scale: Tensor, bias: Tensor, n_tile: int) -> Tensor:
    """The weights of all products as one matrix, whose rows are in the order that the kernel reads them."""
    weights, scales = transformed(levels, scale)
    biases = torch.zeros_like(scales)
    # Each output pixel has this product once.
    biases[5] = bias
    parts = [x.unflatten(1, [-1, n_tile]).transpose(0, 1).flatten(0, 2) for x in [weights, scales, biases]]
    packed: Tensor = torch.ops.jitquant_turbo.pack(parts[0], parts[1], parts[2], 1)
    return packed


def packed(match: Match) -> Value:
    weight = match.weight(QuantizedWeight)
    channels = len(weight.levels)
    scale = match.packer.once((weight, WinogradWeights), lambda: weight.scale.float().expand(channels))
    state = weight.levels, scale, schemas.bias_or_zeros(match, match.bias, channels), OUTPUT_STEP
    return match.build.attribute(
        match.packer.hold(match.build, WinogradWeights, *state), "packed", types.TENSOR
    )
