"""Recurrent layers and cells. One product projects the inputs of all steps, and one call runs the steps."""

from collections.abc import Sequence

from torch import Tensor

from ...backend.match import Match
from ...backend.target import Kernel, Trap
from ...ir import Builder, Constant, Value, constant, types
from ...quant.request import Scheme
from . import calls, rows
from .blocks import as_tensor

_RECURRENT = calls.op("recurrent")
_CURVES = {"aten::rnn_tanh_cell": "aten::tanh", "aten::rnn_relu_cell": "aten::relu"}

_PACKED = Trap("the turbo kernel takes no packed sequence", lambda op: op.node.overload == "data")
_OPEN_LAYOUT = Trap(
    "its batch axis is chosen at run time",
    lambda op: op.node.has_arg("batch_first") and op.node.const("batch_first") is ...,
)


def kernels() -> dict[tuple[str, Scheme], Kernel]:
    return {
        ("recurrent", Scheme.DYNAMIC): Kernel(_RECURRENT, _stack, [_PACKED, _OPEN_LAYOUT, calls.ASYMMETRIC]),
        ("recurrent_cell", Scheme.DYNAMIC): Kernel(_RECURRENT, _cell, [calls.ASYMMETRIC]),
    }


def _stack(match: Match) -> list[Value]:
    node, build, x = match.node, match.build, match.node.inputs[0]
    packs = _packs(match, _biases(node.arg("params")) or [None] * len(match.weights))
    directions, count = 2 if node.const("bidirectional") else 1, len(packs) // 2
    starts = [_unpacked(build, build.op("aten::unbind.int", state), count) for state in _states(match)]
    ends = []
    if node.const("batch_first"):
        x = build.op("aten::transpose.int", x, 0, 1)
    for first in range(0, count, directions):
        results = []
        for index in range(first, first + directions):
            gates, states = _projected(build, x, packs[2 * index]), [start[index] for start in starts]
            y, *states = _steps(build, gates, states, packs[2 * index + 1], index > first)
            results.append(y)
            ends.append(states)
        x = build.op("aten::cat", results, -1) if directions > 1 else results[0]
    if node.const("batch_first"):
        x = build.op("aten::transpose.int", x, 0, 1)
    return [x, *(build.op("aten::stack", list(states)) for states in zip(*ends, strict=True))]


def _cell(match: Match) -> list[Value]:
    node, build = match.node, match.build
    for_input, for_hidden = _packs(match, [node.const("b_ih"), node.const("b_hh")])
    gates = _projected(build, node.inputs[0], for_input)
    if node.kind in _CURVES:
        return [build.op(_CURVES[node.kind], _projected(build, node.arg("hx"), for_hidden, gates))]
    return _steps(build, build.op("aten::unsqueeze", gates, 0), _states(match), for_hidden, False)[1:]


def _biases(params: Value) -> list[Tensor]:
    listed = params.data if isinstance(params, Constant) else map(constant, params.node.inputs)
    return [tensor for tensor in listed if tensor is not ... and tensor.dim() == 1]


def _packs(match: Match, biases: Sequence[Tensor | None]) -> list[Value]:
    return [rows.packed(match, *layer)[0] for layer in zip(match.weights, biases, strict=True)]


def _states(match: Match) -> list[Value]:
    """The hidden state, and an LSTM's cell state."""
    state = match.node.arg("hx")
    return [state] if state.is_tensor else _unpacked(match.build, state, 2)


def _unpacked(build: Builder, tensors: Value, count: int) -> list[Value]:
    return build.node("prim::ListUnpack", [tensors], [types.TENSOR] * count).outputs


def _projected(build: Builder, x: Value, pack: Value, residual: Value | None = None) -> Value:
    return build.op(calls.op("dynamic_linear"), x, pack, None, False, *calls.activation(), False, residual)


def _steps(build: Builder, gates: Value, states: list[Value], pack: Value, is_reversed: bool) -> list[Value]:
    """The hidden state after each step, and then each of the states after the last."""
    cell = states[1] if len(states) > 1 else None
    y, hidden, last_cell = build.invoke(_RECURRENT, gates, states[0], cell, pack, is_reversed).outputs
    return [y, hidden] if cell is None else [y, hidden, as_tensor(build, last_cell)]
