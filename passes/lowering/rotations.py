"""Rotates a layer's input by a float matmul, for the kernels that cannot do so themselves.

    %y = kernel(%x, W)          %1 = (%x * factors).unflatten(-1, [-1, 64]) @ H
                                %y = kernel(%1.flatten(-2), rotated W)

The kernel then sees an ordinary layer with a range for each row.
"""

from dataclasses import replace

from ..analysis.aliasing import Aliases
from ..backend import input_checks, per_row
from ..backend.match import Match
from ..ir import Value
from ..ops.inference import Features
from ..quant.rotation import RotatedWeight, Rotation


class Rotations:
    """Layers that share an input and a Hadamard rotation share the rotated input."""

    def __init__(self, aliases: Aliases) -> None:
        self._aliases = aliases
        self._done: dict[tuple[Value, Rotation], Value] = {}

    def applied(self, match: Match) -> Match:
        """The match of a rotated layer, once its input has been rotated to match its weight."""
        build, layer, weight = match.build, match.node, match.weight(RotatedWeight)
        x, width = layer.inputs[0], weight.shape[1]
        rotated = self._done.get((x, weight.rotation))
        if rotated is None or rotated.node.block not in layer.block.scopes():
            # Multiplying by the factors would promote integers, and broadcast a single feature.
            input_checks.require_float32(build, x)
            if match.features != Features(width):
                build.inline(input_checks.check_features, x, -1, width)
            rotated = per_row.rotated(build, x, weight.rotation)
            if not self._aliases.is_written(x):
                self._done[x, weight.rotation] = rotated
        layer.set_input(0, rotated)
        return replace(match, weights=[weight.quantized], features=Features(width))
