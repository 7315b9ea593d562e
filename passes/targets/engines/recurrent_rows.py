"""Recurrent layers and cells with a range for each sample at each step.

Torch's fused kernels take one range for a whole batch, so an outlier sample costs the others their accuracy.
Here the steps are a loop in the graph. Each row is divided by its largest magnitude before a matmul, and
two extra rows, of -1 and of 1, fix the range that the dynamic kernel finds.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...backend import input_checks, recurrent
from ...backend.match import Match
from ...ir import Builder, Value, types


@dataclass(frozen=True)
class _Linear:
    """One of a cell's two linear layers."""

    packed: Value
    bias: Tensor
    limits: Tensor

    @classmethod
    def all_of(cls, match: Match) -> list["_Linear"]:
        layers = []
        for weight, bias in zip(match.weights, recurrent.biases_of(match), strict=True):
            outputs, inputs = weight.shape
            qweight = match.packer.tensor(weight, "as_qint8")
            packed = match.packer.pack(match.build, "quantized::linear_prepack", qweight, None)
            limits = torch.tensor([[-1.0], [1.0]]).expand(2, inputs)
            layers.append(cls(packed, torch.zeros(outputs) if bias is None else bias.detach(), limits))
        return layers

    def __call__(self, build: Builder, rows: Value, addend: Value | Tensor | None = None) -> Value:
        """The layer's result for a matrix, with any ``addend`` in place of the bias."""
        spans = build.inline(_largest_magnitudes, rows)
        scaled = build.inline(_pinned, rows, spans, self.limits)
        y = build.op("quantized::linear_dynamic", scaled, self.packed)
        return build.inline(_restored, y, spans, self.bias if addend is None else addend)


@dataclass(frozen=True)
class _Cell:
    """``kind`` is that of the op, without ``aten::`` and ``_cell``."""

    kind: str
    for_input: _Linear
    for_hidden: _Linear

    def project(self, build: Builder, rows: Value) -> Value:
        # A GRU gates a part of its hidden layer's result, so the two biases cannot be added up.
        bias = None if self.kind == "gru" else self.for_input.bias + self.for_hidden.bias
        return self.for_input(build, rows, bias)

    def step(self, build: Builder, projected: Value, states: list[Value]) -> list[Value]:
        hidden = states[0]
        if self.kind == "gru":
            return [build.inline(_gru_step, projected, self.for_hidden(build, hidden), hidden)]
        gates = self.for_hidden(build, hidden, projected)
        if self.kind != "lstm":
            return [build.op(f"aten::{self.kind.removeprefix('rnn_')}_", gates)]
        both = build.inline(_lstm_step, gates, states[1])
        return build.node("prim::TupleUnpack", [both], [types.TENSOR] * 2).outputs


def cell(match: Match) -> list[Value]:
    build, x, (only,) = match.build, _input_of(match), _cells_of(match)
    states = recurrent.states_of(match)
    samples = build.op("aten::size.int", x, 0)
    states = [build.inline(_state_for, state, samples) for state in states]
    return only.step(build, only.project(build, x), states)


def stack(match: Match) -> list[Value]:
    """The layers work on the rows of all steps, one step after another, as a packed sequence has them."""
    build, node, x, cells = match.build, match.node, _input_of(match), _cells_of(match)
    is_packed = node.has_arg("batch_sizes")
    if is_packed:
        rows, sizes = x, build.inline(_listed, node.arg("batch_sizes"))
    else:
        x = build.inline(_steps_first, x, node.arg("batch_first"))
        rows, sizes = build.op("aten::flatten.using_ints", x, 0, 1), build.inline(_equal_sizes, x)
    samples = build.inline(_first, sizes)

    def run_layer(rows: Value, index: int, states: list[Value], is_reversed: bool) -> list[Value]:
        step = _for_running_samples(cells[index].step) if is_packed else cells[index].step
        steps = build.op("aten::split_with_sizes", cells[index].project(build, rows), sizes)
        return _loop(build, step, steps, [build.inline(_state_for, s, samples) for s in states], is_reversed)

    y, *states = recurrent.layer_by_layer(match, rows, run_layer)
    return [y if is_packed else build.inline(_as_sequences, y, x, node.arg("batch_first")), *states]


_Step = Callable[[Builder, Value, list[Value]], list[Value]]


def _loop(build: Builder, step: _Step, steps: Value, states: list[Value], is_reversed: bool) -> list[Value]:
    """The rows of all steps' hidden states, and then the last states. Each result takes its input's place."""
    count = build.node("aten::len", [steps], [types.INT]).output

    def turn(build: Builder, index: Value, states: list[Value]) -> list[Value]:
        at = build.op("aten::sub.int", -1, index) if is_reversed else index
        states = step(build, build.node("aten::__getitem__", [steps, at], [types.TENSOR]).output, states)
        build.inline(_store, steps, at, states[0])
        return states

    last = build.repeat(count, states, turn)
    return [build.op("aten::cat", steps), *last]


def _for_running_samples(step: _Step) -> _Step:
    """The step for a packed sequence, in which the later samples may have ended."""

    def partial_step(build: Builder, projected: Value, states: list[Value]) -> list[Value]:
        running = build.op("aten::size.int", projected, 0)
        new = step(build, projected, [build.op("aten::narrow", state, 0, 0, running) for state in states])
        return [build.inline(_updated, *pair) for pair in zip(states, new, strict=True)]

    return partial_step


def _cells_of(match: Match) -> list[_Cell]:
    kind, layers = match.node.kind.removeprefix("aten::").removesuffix("_cell"), _Linear.all_of(match)
    return [_Cell(kind, *pair) for pair in zip(layers[::2], layers[1::2], strict=True)]


def _input_of(match: Match) -> Value:
    # Dividing by the rows' ranges would make floats of integers.
    input_checks.require_float32(match.build, match.node.inputs[0])
    return match.build.op("aten::detach", match.node.inputs[0])


def _state_for(state: Tensor, samples: int) -> Tensor:
    # The view raises on another batch, which the steps would broadcast.
    return state.detach().view(samples, state.size(1))


def _largest_magnitudes(rows: Tensor) -> Tensor:
    return rows.abs().amax([1], keepdim=True).clamp_min_(1e-30)


def _pinned(rows: Tensor, spans: Tensor, limits: Tensor) -> Tensor:
    return torch.cat([rows / spans, limits])


def _restored(products: Tensor, spans: Tensor, addend: Tensor) -> Tensor:
    return torch.addcmul(addend, products[:-2], spans)


def _lstm_step(gates: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    admit, keep, new, emit = gates.chunk(4, 1)
    state = (keep.sigmoid_() * state).addcmul_(admit.sigmoid_(), new.tanh_())
    return state.tanh().mul_(emit.sigmoid_()), state


def _gru_step(of_input: Tensor, of_hidden: Tensor, hidden: Tensor) -> Tensor:
    reset_x, keep_x, new_x = of_input.chunk(3, 1)
    reset, keep, new = of_hidden.chunk(3, 1)
    new = torch.addcmul(new_x, reset.add_(reset_x).sigmoid_(), new).tanh_()
    return new.lerp_(hidden, keep.add_(keep_x).sigmoid_())


def _listed(batch_sizes: Tensor) -> list[int]:
    sizes: list[int] = batch_sizes.tolist()
    return sizes


def _equal_sizes(x: Tensor) -> list[int]:
    return [x.size(1)] * x.size(0)


def _first(sizes: list[int]) -> int:
    return sizes[0]


def _steps_first(x: Tensor, batch_first: bool) -> Tensor:
    return x.transpose(0, int(batch_first))


def _as_sequences(rows: Tensor, like: Tensor, batch_first: bool) -> Tensor:
    return rows.view(like.size(0), like.size(1), rows.size(1)).transpose(0, int(batch_first))


def _store(steps: list[Tensor], at: int, hidden: Tensor) -> None:
    steps[at] = hidden.narrow(0, 0, steps[at].size(0))


def _updated(state: Tensor, new: Tensor) -> Tensor:
    return torch.cat([new, state[new.size(0) :]])
