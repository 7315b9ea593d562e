"""Finds where a trained model rounds, and to what."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..analysis.aliasing import Aliases
from ..errors import ModelError
from ..ir import Builder, Node, Value, constant
from ..ir.graph import GET_STATE
from ..program import Program
from ..quant.qparams import QMAX, QParams
from ..simplify.freeze import fold_constants
from .torch_idioms import make_operands_constant

PER_TENSOR = "aten::fake_quantize_per_tensor_affine"
_PER_CHANNEL = "aten::fake_quantize_per_channel_affine"
_FUSED = "aten::fused_moving_avg_obs_fake_quant"


@dataclass(frozen=True, eq=False)
class Grid:
    """The values ``scale * (level - zero_point)`` for levels from ``low`` to ``high``."""

    scale: Tensor
    zero_point: Tensor
    low: int
    high: int
    axis: int | None

    @property
    def unsigned_shift(self) -> int | None:
        """What moves the levels into 0..255, if they fit in 8 bits."""
        shift = 128 if self.low < 0 else 0
        return shift if self.low + shift >= 0 and self.high + shift <= QMAX else None

    @property
    def qparams(self) -> QParams | None:
        """How kernels would hold an activation on this grid, if they can."""
        if self.axis is not None or (shift := self.unsigned_shift) is None:
            return None
        return QParams(float(self.scale), int(self.zero_point) + shift, self.high + shift)

    def round(self, x: Tensor) -> Tensor:
        if self.axis is None:
            return torch.fake_quantize_per_tensor_affine(x, *self._settings())
        return torch.fake_quantize_per_channel_affine(x, *self._settings())

    def emit(self, build: Builder, x: Value) -> Value:
        return build.op(PER_TENSOR if self.axis is None else _PER_CHANNEL, x, *self._settings())

    def _settings(self) -> tuple[Any, ...]:
        if self.axis is None:
            return float(self.scale), int(self.zero_point), self.low, self.high
        return self.scale, self.zero_point, self.axis, self.low, self.high


def find_grids(program: Program) -> dict[Node, Grid]:
    """Freeze all but the scales, which keeps the rounding of weights from being folded away."""
    roundings = (PER_TENSOR, _PER_CHANNEL, _FUSED)
    scales = {node.arg("scale").node.attrs.get("path") for node in program.walk() if node.kind in roundings}
    frozen = set(program.state) - scales
    fold_constants(program, frozen)
    if make_operands_constant(program):
        fold_constants(program, frozen)
    for node in program.walk():
        if node.kind == _FUSED:
            _unfuse(program, node)
    aliases, grids = Aliases(program), {}
    for node in program.walk():
        if node.kind in (PER_TENSOR, _PER_CHANNEL) and (grid := _read(program, node)):
            if aliases.is_written(node.arg("scale")):
                raise _still_observing(node)
            grids[node] = grid
    return grids


def _still_observing(node: Node) -> ModelError:
    return ModelError(
        f"The range of the fake-quantizer {node.path or node.name} still changes as the model runs. "
        "If the model was traced, apply disable_observer before tracing it."
    )


def _unfuse(program: Program, node: Node) -> None:
    """Replace torch's op that observes and rounds at once. It is run once, to learn its qparams."""
    arguments = [_data(program, value) for value in node.inputs[1:]]
    if any(item is ... for item in arguments) or arguments[0].item():
        raise _still_observing(node)
    off, on, *buffers = (tensor.detach().cpu().clone() for tensor in arguments[:6])
    low, high, axis, per_row, symmetric = arguments[7:]
    result = node.inputs[0]
    if on.item():
        least, most, scale, zero_point = buffers
        rows = torch.zeros(least.numel(), 1)
        torch.fused_moving_avg_obs_fake_quant(
            rows, off, on, least, most, scale, zero_point, 0.0, low, high, 0, per_row, symmetric
        )
        result = Grid(scale, zero_point, low, high, axis if per_row else None).emit(Builder(node), result)
    node.replace_with(result)


def _data(program: Program, value: Value) -> Any:
    return program.state[value.node.attrs["path"]].value if value.node.kind == GET_STATE else constant(value)


def _read(program: Program, node: Node) -> Grid | None:
    """None if the settings are computed at run time."""
    assert node.signature is not None
    data = {name: _data(program, node.arg(name)) for name in list(node.signature.positions)[1:]}
    if any(item is ... for item in data.values()):
        return None
    scale = torch.as_tensor(data["scale"]).detach().float().cpu().reshape(-1).clone()
    zero_point = torch.as_tensor(data["zero_point"]).detach().cpu().reshape(-1).clone()
    if zero_point.is_floating_point():
        return None
    return Grid(scale, zero_point.int(), data["quant_min"], data["quant_max"], data.get("axis"))
