"""Static arithmetic, activations, joins, and the ops that only move levels."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...backend import input_checks
from ...backend.data_movement import pad_with_zero_point, same_op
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
    finishing = partial(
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
    table = {
        **dict.fromkeys(schemas.ACTIVATIONS, activation),
        "add": finishing(schemas.op("add"), partial(_binary, "add")),
        "mul": finishing(schemas.op("multiply"), partial(_binary, "multiply")),
        "add_scalar": scalar,
        "mul_scalar": scalar,
        "batch_norm": finishing(schemas.op("affine"), _batch_norm),
        "cat": Kernel(schemas.op("cat"), _cat),
        "stack": Kernel(schemas.op("cat"), _stack),
        "pad": Kernel("aten::constant_pad_nd", _pad),
        "shape": Kernel("the same aten op", _shape_op, incidental=True),
        "order": Kernel("the same aten op", same_op),
    }
    # The kernels compute in float32, so they can also run a float op that stands beside a conversion.
    in_float = {
        name: replace(table[name], tails=(), incidental=True) for name in (*schemas.ACTIVATIONS, "add", "mul")
    }
    return {(name, Scheme.STATIC): kernel for name, kernel in table.items()} | {
        (name, Scheme.FLOAT): kernel for name, kernel in in_float.items()
    }


def narrow_leaky_ranges(program: Program) -> bool:
    """Give each leaky ReLU the range that it leaves of its operand's, for a kernel that it is fused onto."""
    for node in program.walk():
        request = program.requests.get(node.name)
        if node.kind != "aten::leaky_relu" or request is None or request.from_qconfig:
            continue
        slope, seen = (
            node.const("negative_slope"),
            program.ranges.usable(result_key(node.inputs[0].node.name)),
        )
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
    finish = (*schemas.activation(*match.tail), *schemas.output(match.output))
    return match.build.op(schemas.op(name), *first, *second, *finish)


def _activation(match: Match) -> Value:
    activation = schemas.activation(match.node)
    if match.inputs and _changes_no_level(match, activation):
        return match.x
    arguments = (
        *schemas.operand(match.unconverted(match.node.inputs[0])),
        *activation,
        *schemas.output(match.output),
    )
    return match.build.op(schemas.op("activate"), *arguments)


def _changes_no_level(match: Match, activation: schemas.Activation) -> bool:
    """Whether the op clamps to limits that its operand's grid keeps to already."""
    grid = match.inputs[0].qparams
    if match.output != grid or activation.name not in ("relu", "clamp"):
        return False
    lowest, highest = grid.limits
    if activation.name == "relu":
        return lowest == 0
    return activation.alpha < lowest + grid.scale / 2 and activation.beta > highest - grid.scale / 2


def _with_number(match: Match) -> Value:
    number, is_sum = float(match.node.const("other")), match.node.kind == "aten::add"
    if match.output is not None and not match.tail:
        # The result's grid is the operand's, moved or stretched to suit, unless zero would leave it.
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
    finish = (*schemas.activation(*match.tail), *schemas.output(match.output))
    return match.build.op(schemas.op("affine"), *schemas.operand(match.inputs[0]), gain, bias, *finish)


def _cat(match: Match) -> Value:
    return _joined(match, [operand.value for operand in match.inputs])


def _stack(match: Match) -> Value:
    dim = match.node.arg("dim")
    return _joined(match, [match.build.op("aten::unsqueeze", x.value, dim) for x in match.inputs])


def _joined(match: Match, parts: list[Value]) -> Value:
    scales = [operand.qparams.scale for operand in match.inputs]
    zero_points = [operand.qparams.zero_point for operand in match.inputs]
    dim = match.node.arg("dim")
    return match.build.op(schemas.op("cat"), parts, scales, zero_points, dim, *match.output_args)
