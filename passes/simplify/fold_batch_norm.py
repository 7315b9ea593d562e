"""Folds a batch norm into the convolution or linear layer before it.

With g = gamma / sqrt(variance + eps), per output channel:

    bn(W x + b) = (g W) x + g (b - mean) + beta

    %y = aten::conv2d(%x, W, b)
    %z = aten::batch_norm(%y, ...)        %z = aten::conv2d(%x, gW, b')

The algebra needs the norm's axis, which is 1, to be the layer's channel axis. That depends on the
rank: it is not so for an unbatched convolution, or for a linear layer on a sequence.
"""

from collections.abc import Hashable

import torch

from ..analysis import effects
from ..analysis.aliasing import Aliases
from ..analysis.tensors import TensorFacts
from ..ir import Builder, Constant, Node
from ..ir.data import identity
from ..ops import channel_axes, geometry, table
from ..ops.batch_norm import STATISTICS, gain_and_bias
from ..ops.traits import Trait
from ..program import Program


def fold_batch_norm(program: Program) -> bool:
    """Fold batch norms into the convolutions and linear layers before them, where that is exact."""
    folded: dict[Hashable, tuple[object, Constant, Constant]] = {}
    facts = TensorFacts(Aliases(program), program.walk())
    for norm in program.walk():
        if norm.kind != "aten::batch_norm" or not _can_fold(norm):
            continue
        layer = norm.inputs[0].node
        needed, rank = layer.const("weight").dim(), facts.rank(layer.output, norm)
        if rank is None and _is_batched(layer, program):
            Builder(layer).inline(_require_rank, layer.inputs[0], needed)
        elif rank != needed:
            continue
        sources = [layer.const("weight"), layer.const("bias"), *map(norm.const, STATISTICS)]
        if (key := identity(sources)) not in folded:
            folded[key] = (sources, *_fold(layer, norm))
        layer.set_arg("weight", folded[key][1])
        layer.set_arg("bias", folded[key][2])
        program.move_result(norm.name, layer.name)
        norm.replace_with(layer.output)
    return bool(folded)


def _can_fold(norm: Node) -> bool:
    """Whether the norm has constant statistics and is a constant layer's only user, whatever the rank."""
    layer = norm.inputs[0].node
    return (
        table.has(layer, Trait.LAYER)
        and norm.const("training") is False
        and norm.const("running_mean") is not None
        and all(isinstance(x, Constant) for x in (*map(norm.arg, STATISTICS), *layer.inputs[1:]))
        and effects.data_users(layer.output) == [norm]
        and layer.block is norm.block
        and len(channel_axes.by_output_channel(layer)) == norm.const("running_mean").numel()
    )


def _is_batched(layer: Node, program: Program) -> bool:
    """A linear layer is as likely to see a sequence as a batch, so only calibration can tell."""
    shapes = program.statistics.shapes.get(layer.name)
    if shapes is not None:
        return list(shapes.ranks) == [layer.const("weight").dim()]
    return geometry.spatial_axes(layer) > 0


def _require_rank(x: torch.Tensor, rank: int) -> None:
    if x.dim() != rank:
        raise ValueError("a layer with a folded batch norm got an input of another rank")


def _fold(layer: Node, norm: Node) -> tuple[Constant, Constant]:
    gain, bias = gain_and_bias(norm, added=layer.const("bias"))
    weight, dtype = channel_axes.scale_output_channels(layer, gain), layer.const("weight").dtype
    return Constant(weight.to(dtype)), Constant(bias.to(dtype))
