"""Takes the mean of a layer's weight rounding error out through its bias.

Inputs seldom average to zero, so rounded weights shift each output channel by
``(W_rounded - W) @ mean(x)``, and later layers pass such shifts on undiminished. Dynamic linear layers
are left alone: they mostly see sequences, whose mean is that of the padding. Those with
fitted weights are not, as their few levels shift a result by much more.

A window that lies partly in the padding is shifted less. So a correction is kept only if it lowers the
error on the layer's synthetic rows. A convolution that takes the model's input at any size is left alone
too: a correction for calibration's mean would drown a faint sample.
"""

import torch

from ..analysis.flow import Flow
from ..ir import Constant
from ..layer_error import mean_error
from ..ops import channel_axes
from ..program import Program
from ..quant.precision import Precision, Scheme
from ..quant.statistics import operand_key
from ..range_analysis.input_scale import input_values


def correct_bias(program: Program) -> bool:
    """Cancel the shift that rounding its weights gives each output channel of a layer."""
    nodes, changed = program.named_nodes(), False
    users, given = program.weight_uses(), input_values(program, Flow(program))
    for name, (rounded, *_) in program.weights.items():
        node, stats = nodes[name], program.statistics.channel_stats.get(operand_key(name, 0))
        if stats is None or users[rounded] > 1:
            continue
        decision = program.plan.decisions[name]
        is_searched = decision.weight_format is not None and decision.weight_format.searched
        is_per_sample = decision.precision is Precision.PER_SAMPLE
        if program.requests[name].from_qconfig or not (
            decision.scheme is Scheme.STATIC or is_searched or is_per_sample
        ):
            continue
        if not channel_axes.is_plain_layer(node):
            continue
        if node.inputs[0] in given and (
            is_per_sample or decision.precision is Precision.STATIC_WITH_FALLBACK
        ):
            continue
        weight, bias = node.const("weight"), node.const("bias")
        errors = rounded.dequantize().sub_(weight)
        error = errors.reshape(*weight.shape[:2], -1).sum(2)
        means = stats.mean.view(-1, error.shape[1], 1)
        shift = torch.bmm(error.view(len(means), -1, error.shape[1]), means).flatten()
        measured = mean_error(node, errors, program)
        if measured is not None and (measured - shift).norm() >= measured.norm():
            continue
        node.set_arg("bias", Constant(((0 if bias is None else bias) - shift).to(weight.dtype)))
        changed = True
    return changed
