"""Corrects each layer's bias for the mean of its weight's quantization error.

Inputs seldom average to zero, so quantized weights shift each output channel by
``(W_quantized - W) @ mean(x)``, and later layers pass such shifts on undiminished. Dynamic linear layers
are left alone: they mostly see sequences, whose mean is that of the padding. Those with
MSE-searched weights are corrected, as so few bits shift a result by much more, unless their
rounding is compensated.

A window that lies partly in the padding is shifted less. So a correction is kept only if it lowers the
error on the layer's synthetic rows. A convolution that takes the model's input at any size is left alone
too: a correction for calibration's mean would swamp a small sample.
"""

import torch

from ..analysis.flow import Flow
from ..ir import Constant
from ..layer_error import mean_error, needs_bias_correction
from ..ops import channel_axes
from ..program import Program
from ..quant.precision import Precision, Scheme
from ..quant.statistics import operand_key
from ..range_analysis.input_scale import input_values


def correct_bias(program: Program) -> bool:
    """Cancel the shift that quantizing its weights gives each output channel of a layer."""
    nodes, changed = program.named_nodes(), False
    users, model_inputs = program.weight_uses(), input_values(program, Flow(program))
    for name, (quantized, *_) in program.weights.items():
        node, stats = nodes[name], program.statistics.channel_stats.get(operand_key(name, 0))
        if stats is None or users[quantized] > 1 or not channel_axes.is_plain_layer(node):
            continue
        decision = program.plan.decisions[name]
        has_few_bits = needs_bias_correction(node, decision.weight_format, program)
        is_per_sample = decision.precision is Precision.PER_SAMPLE
        is_eligible = decision.scheme is Scheme.STATIC or has_few_bits or is_per_sample
        takes_any_range = is_per_sample or decision.precision is Precision.STATIC_WITH_FALLBACK
        if program.requests[name].from_qconfig or not is_eligible:
            continue
        if takes_any_range and node.inputs[0] in model_inputs:
            continue
        weight, bias = node.const("weight"), node.const("bias")
        errors = quantized.dequantize().sub_(weight)
        error = errors.reshape(*weight.shape[:2], -1).sum(2)
        means = stats.mean.view(-1, error.shape[1], 1)
        shift = torch.bmm(error.view(len(means), -1, error.shape[1]), means).flatten()
        measured = mean_error(node, errors, program)
        if measured is not None and (measured - shift).norm() >= measured.norm():
            continue
        node.set_arg("bias", Constant(((0 if bias is None else bias) - shift).to(weight.dtype)))
        changed = True
    return changed
