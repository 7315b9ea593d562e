"""Recurrent layers and cells. One matmul projects the inputs of all steps, and one call runs the steps."""

from ...backend.match import Match
from ...backend.recurrent import biases_of, layer_by_layer, states_of
from ...backend.target import Kernel, Trap
from ...ir import Builder, Value
from ...quant.precision import Scheme
from . import dynamic_linear, schemas
from .transformer import as_tensor

_RECURRENT = schemas.op("recurrent")
_RNN_ACTIVATIONS = {"aten::rnn_tanh_cell": "aten::tanh", "aten::rnn_relu_cell": "aten::relu"}

_PACKED = Trap("the turbo kernel takes no packed sequence", lambda op: op.node.overload == "data")
_OPEN_LAYOUT = Trap(
    "its batch axis is chosen at run time",
    lambda op: op.node.has_arg("batch_first") and op.node.const("batch_first") is ...,
)


def kernels() -> dict[tuple[str, Scheme], Kernel]:
    return {
        ("recurrent", Scheme.DYNAMIC): Kernel(
            _RECURRENT, _stack, [_PACKED, _OPEN_LAYOUT, schemas.ASYMMETRIC]
        ),
        ("recurrent_cell", Scheme.DYNAMIC): Kernel(_RECURRENT, _cell, [schemas.ASYMMETRIC]),
    }


def _stack(match: Match) -> list[Value]:
    build, packs = match.build, _packs(match)

    def swapped(x: Value) -> Value:
        return build.op("aten::transpose.int", x, 0, 1) if match.node.const("batch_first") else x

    def run_layer(x: Value, index: int, states: list[Value], is_reversed: bool) -> list[Value]:
        gates = _projected(build, x, packs[2 * index])
        return _steps(build, gates, states, packs[2 * index + 1], is_reversed)

    y, *states = layer_by_layer(match, swapped(match.node.inputs[0]), run_layer)
    return [swapped(y), *states]


def _cell(match: Match) -> list[Value]:
    node, build = match.node, match.build
    for_input, for_hidden = _packs(match)
    gates = _projected(build, node.inputs[0], for_input)
    if node.kind in _RNN_ACTIVATIONS:
        return [build.op(_RNN_ACTIVATIONS[node.kind], _projected(build, node.arg("hx"), for_hidden, gates))]
    return _steps(build, build.op("aten::unsqueeze", gates, 0), states_of(match), for_hidden, False)[1:]


def _packs(match: Match) -> list[Value]:
    return [
        dynamic_linear.packed(match, *layer)[0] for layer in zip(match.weights, biases_of(match), strict=True)
    ]


def _projected(build: Builder, x: Value, pack: Value, residual: Value | None = None) -> Value:
    return build.op(
        schemas.op("dynamic_linear"), x, pack, None, False, *schemas.activation(), False, residual
    )


def _steps(build: Builder, gates: Value, states: list[Value], pack: Value, is_reversed: bool) -> list[Value]:
    """The hidden state after each step, and then each of the states after the last."""
    cell = states[1] if len(states) > 1 else None
    y, hidden, last_cell = build.invoke(_RECURRENT, gates, states[0], cell, pack, is_reversed).outputs
    return [y, hidden] if cell is None else [y, hidden, as_tensor(build, last_cell)]
