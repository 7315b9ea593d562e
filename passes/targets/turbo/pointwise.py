"""Static arithmetic, activations, concatenation, and the ops that only move quantized values."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...backend import input_checks
from ...backend.data_movement import cat_operands, pad_with_zero_point, same_op
from ...backend.match import Match
from ...backend.reference_target import RELU
from ...backend.target import Kernel
from ...ir import Role, Value
from ...ops.batch_norm import gain_and_bias
from ...ops.inference import Features
from ...program import Program
from ...quant.precision import Scheme
from ...quant.statistics import result_key
from . import schemas


def kernels() -> dict[tuple[str, Scheme], Kernel]:
    with_epilogue = partial(
        Kernel,
        traps=[schemas.SCALED_ELU],
        tails=schemas.ACTIVATION_TAILS,
        float_tails=schemas.ACTIVATION_TAILS,
        float_output=True,
        mixes_operands=True,
    )
    activation = Kernel(schemas.op("activate"), _activation, [schemas.SCALED_ELU], float_output=True)
    scalar = Kernel(
        schemas.op("affine"),
        _with_number,
        [schemas.SCALED_ELU],
        RELU,
        float_output=True,
        float_tails=schemas.ACTIVATION_TAILS,
    )
    by_name = {
        **dict.fromkeys(schemas.ACTIVATIONS, activation),
        "add": with_epilogue(schemas.op("add"), partial(_binary, "add")),
        "mul": with_epilogue(schemas.op("multiply"), partial(_binary, "multiply")),
        "add_scalar": scalar,
        "mul_scalar": scalar,
        "batch_norm": with_epilogue(schemas.op("affine"), _batch_norm),
        "cat": Kernel(schemas.op("cat"), _cat),
        "stack": Kernel(schemas.op("cat"), _cat),
        "pad": Kernel("aten::constant_pad_nd", _pad),
        "shape": Kernel("the same aten op", _shape_op, incidental=True),
        "order": Kernel("the same aten op", same_op),
    }
    # The kernels compute in float32, so they can also run a float op that stands beside a conversion.
    in_float = {
        name: replace(by_name[name], tails=(), incidental=True)
        for name in (*schemas.ACTIVATIONS, "add", "mul")
    }
    return {(name, Scheme.STATIC): kernel for name, kernel in by_name.items()} | {
        (name, Scheme.FLOAT): kernel for name, kernel in in_float.items()
    }


def narrow_leaky_ranges(program: Program) -> bool:
    """Derive each leaky ReLU's output range from its input's, for a kernel that has it as an epilogue."""
    for node in program.walk():
        request = program.requests.get(node.name)
        if node.kind != "aten::leaky_relu" or request is None or request.from_qconfig:
            continue
        slope = node.const("negative_slope")
        seen = program.ranges.usable(result_key(node.inputs[0].node.name))
        if slope is not ... and 0 <= slope <= 1 and seen is not None:
            low, high = seen.qparams.limits
            program.ranges.setdefault(result_key(node.name), seen.with_limits(slope * low, high))
    return False


def _shape_op(match: Match) -> list[Value]:
    results = same_op(match)
    results[0].node.role = Role.KERNEL
    return results


def _pad(match: Match) -> Value:
    padded = pad_with_zero_point(match)
    padded.node.role = Role.KERNEL
    return padded


def _binary(name: str, match: Match) -> Value:
    first, second = (schemas.operand(match.unconverted(x)) for x in match.node.inputs[:2])
    return match.build.op(schemas.op(name), *first, *second, *schemas.epilogue(match, match.tail))


def _activation(match: Match) -> Value:
    activation = schemas.activation(match.node)
    if match.inputs and _is_redundant(match, activation):
        return match.x
    x = schemas.operand(match.unconverted(match.node.inputs[0]))
    return match.build.op(schemas.op("activate"), *x, *activation, *schemas.output(match.output))


def _is_redundant(match: Match, activation: schemas.Activation) -> bool:
    """Whether the op clamps to limits that its operand's qparams already enforce."""
    qparams = match.inputs[0].qparams
    if match.output != qparams or activation.name not in ("relu", "clamp"):
        return False
    lowest, highest = qparams.limits
    if activation.name == "relu":
        return lowest == 0
    return activation.alpha < lowest + qparams.scale / 2 and activation.beta > highest - qparams.scale / 2


def _with_number(match: Match) -> Value:
    number, is_sum = float(match.node.const("other")), match.node.kind == "aten::add"
    if match.output is not None and not match.tail:
        # The result's qparams are the operand's, shifted or scaled, unless zero would then be out of range.
        if match.output.scale == match.inputs[0].qparams.scale if is_sum else number > 0:
            return match.x
    gain, bias = (1.0, number) if is_sum else (number, 0.0)
    return _affine(match, torch.tensor(gain), torch.tensor(bias))


def _batch_norm(match: Match) -> Value:
    gain, bias = gain_and_bias(match.node, torch.float64)
    # A single channel would broadcast, where the float op raises.
    if match.rank is None or match.features != Features(len(gain), match.rank - 2):
        match.build.inline(input_checks.check_features, match.x, 1, len(gain))
    return _affine(match, _by_channel(match, gain.float()), _by_channel(match, bias.float()))


def _by_channel(match: Match, values: Tensor) -> Tensor | Value:
    if match.rank is None:
        return match.build.inline(_along_axis_1, values, match.x)
    return values.view(-1, *[1] * (match.rank - 2))


def _along_axis_1(values: Tensor, x: Tensor) -> Tensor:
    return values.view([-1] + [1] * (x.dim() - 2))


def _affine(match: Match, gain: Tensor | Value, bias: Tensor | Value) -> Value:
    epilogue = schemas.epilogue(match, match.tail)
    return match.build.op(schemas.op("affine"), *schemas.operand(match.inputs[0]), gain, bias, *epilogue)


def _cat(match: Match) -> Value:
    scales = [operand.qparams.scale for operand in match.inputs]
    zero_points = [operand.qparams.zero_point for operand in match.inputs]
    parts, dim = cat_operands(match), match.node.arg("dim")
    return match.build.op(schemas.op("cat"), parts, scales, zero_points, dim, *match.output_args)
