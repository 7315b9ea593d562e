"""Measures by gradients how each op's quantization error changes the outputs, for all ops in one run.

    %y = aten::linear(%x, ...)        %f = aten::linear(%x, ...)     a float copy
                                      %s = aten::linear(%x, ...)     the planned op
                                      %y = %f + gain * (%s - %f)     with a gain of 0 for each row

The model computes what it does in float. An output's derivative by a gain is, to first order, what the
quantization errors of that row add to the output.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..analysis.flow import Flow
from ..calibration.recorders import install
from ..ir import Builder, types
from ..ops import channel_axes
from ..program import Program
from ..quant.plan import Plan
from .shadow import run_beside

_MIXER = "_jitquant_mixer"


class _Mixer(nn.Module):
    mixed: list[tuple[int, Tensor, Tensor, float]]

    def __init__(self) -> None:
        super().__init__()
        self.mixed = []

    def forward(self, index: int, axis: int, exact: Tensor, quantized: Tensor) -> Tensor:
        if not exact.is_floating_point() or exact.is_nested or exact.numel() == 0:
            return exact
        if exact.size() != quantized.size():
            return exact
        error = (quantized.detach() - exact.detach()).nan_to_num(0.0, 0.0, 0.0)
        signal = torch.linalg.vector_norm(exact.detach().float().nan_to_num(0.0, 0.0, 0.0))
        own = float(torch.linalg.vector_norm(error.float()) / signal.clamp(min=1e-30)) ** 2
        rows = list(exact.size())
        if len(rows) >= -axis:
            rows[axis] = 1
        gain = exact.new_zeros(rows).requires_grad_()
        result = torch.addcmul(exact, error, gain)
        self.mixed.append((index, gain, result, own))
        return result


class InjectedError(NamedTuple):
    """One run of one op. ``own_error`` is the noise in its result over that result's power."""

    name: str
    gain: Tensor
    result: Tensor
    own_error: float


def insert_gains(program: Program) -> bool:
    """Run each quantized op on the side, and add its error to the float result with a gain of 0."""
    install(program, _MIXER, _Mixer())
    for index, group, copies in run_beside(program, program.plan.quantized()):
        if (result := group[-1].outputs[0]).is_tensor:
            build, users = Builder.after(group[-1]), copies[result].users
            mixer = build.state(_MIXER, program.state[_MIXER].type)
            arguments = [index, channel_axes.layer_axis(group[0]) or -1, copies[result], result]
            copies[result].replace_uses(build.call_method(mixer, "forward", arguments, types.TENSOR), users)
    return bool(program.plan.quantized())


def last_ops(program: Program) -> set[str]:
    """The quantized ops whose results no other one reads, however far on."""
    nodes = program.named_nodes()
    decisions = program.plan.quantized()
    hidden = Flow(program).before(value for decision in decisions for value in nodes[decision.name].inputs)
    return {d.name for d in decisions if nodes[d.last].outputs[0] not in hidden}


def drain_injected_errors(module: torch.jit.ScriptModule, plan: Plan) -> list[InjectedError]:
    """The errors of the ops that have run since the last call."""
    mixer, decisions = getattr(module, _MIXER), plan.quantized()
    mixed, mixer.mixed = mixer.mixed, []
    return [InjectedError(decisions[index].name, *rest) for index, *rest in mixed]
