"""Takes a stack of recurrent layers apart, for targets that run each layer and direction on its own."""

from collections.abc import Callable

from torch import Tensor

from ..ir import Builder, Constant, Value, constant, types
from .match import Match

# Given the input, the layer's index, its first states and whether it runs backwards, this gives the hidden
# state after each step, and then each of the states after the last.
RunLayer = Callable[[Value, int, list[Value], bool], list[Value]]


def layer_by_layer(match: Match, x: Value, run_layer: RunLayer) -> list[Value]:
    """The outputs and the last states of the whole stack. Each direction of a layer has its own index."""
    build, count = match.build, len(match.weights) // 2
    directions = 2 if match.node.const("bidirectional") else 1
    starts = [_unpacked(build, build.op("aten::unbind.int", state), count) for state in states_of(match)]
    ends = []
    for first in range(0, count, directions):
        results = []
        for index in range(first, first + directions):
            y, *states = run_layer(x, index, [start[index] for start in starts], index > first)
            results.append(y)
            ends.append(states)
        x = build.op("aten::cat", results, -1) if directions > 1 else results[0]
    return [x, *(build.op("aten::stack", list(states)) for states in zip(*ends, strict=True))]


def biases_of(match: Match) -> list[Tensor | None]:
    """The bias of each weight of a stack or a cell."""
    if not match.node.has_arg("params"):
        return [match.node.const("b_ih"), match.node.const("b_hh")]
    params = match.node.arg("params")
    listed = params.data if isinstance(params, Constant) else map(constant, params.node.inputs)
    biases: list[Tensor | None] = [tensor for tensor in listed if tensor is not ... and tensor.dim() == 1]
    return biases or [None] * len(match.weights)


def states_of(match: Match) -> list[Value]:
    """The hidden state, and an LSTM's cell state."""
    state = match.node.arg("hx")
    return [state] if state.is_tensor else _unpacked(match.build, state, 2)


def _unpacked(build: Builder, tensors: Value, count: int) -> list[Value]:
    return build.node("prim::ListUnpack", [tensors], [types.TENSOR] * count).outputs
