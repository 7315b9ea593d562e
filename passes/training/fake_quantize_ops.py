"""Finds the fake-quantize ops of a trained model, and their qparams."""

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
class FakeQuantParams:
    """The constant arguments of a fake-quantize op. ``low`` and ``high`` are its quant_min and quant_max."""

    scale: Tensor
    zero_point: Tensor
    low: int
    high: int
    axis: int | None

    @property
    def unsigned_shift(self) -> int:
        """What to add to the quantized values to make them unsigned."""
        return 128 if self.low < 0 else 0

    @property
    def fits_8_bits(self) -> bool:
        return self.low + self.unsigned_shift >= 0 and self.high + self.unsigned_shift <= QMAX

    @property
    def qparams(self) -> QParams:
        """How kernels hold an activation with these settings, which must be per tensor and fit 8 bits."""
        shift = self.unsigned_shift
        return QParams(float(self.scale), int(self.zero_point) + shift, self.high + shift)

    def apply(self, x: Tensor) -> Tensor:
        if self.axis is None:
            return torch.fake_quantize_per_tensor_affine(x, *self._settings())
        return torch.fake_quantize_per_channel_affine(x, *self._settings())

    def emit(self, build: Builder, x: Value) -> Value:
        return build.op(PER_TENSOR if self.axis is None else _PER_CHANNEL, x, *self._settings())

    def _settings(self) -> tuple[Any, ...]:
        if self.axis is None:
            return float(self.scale), int(self.zero_point), self.low, self.high
        return self.scale, self.zero_point, self.axis, self.low, self.high


def find_fake_quantizers(program: Program) -> dict[Node, FakeQuantParams]:
    """Freeze all but the scales, which keeps the weights' fake-quantizers from being folded away."""
    kinds = (PER_TENSOR, _PER_CHANNEL, _FUSED)
    scales = {node.arg("scale").node.attrs.get("path") for node in program.walk() if node.kind in kinds}
    frozen = set(program.state) - scales
    fold_constants(program, frozen)
    if make_operands_constant(program):
        fold_constants(program, frozen)
    for node in program.walk():
        if node.kind == _FUSED:
            _unfuse(program, node)
    aliases, found = Aliases(program), {}
    for node in program.walk():
        if node.kind in (PER_TENSOR, _PER_CHANNEL) and (params := _read(program, node)):
            if aliases.is_written(node.arg("scale")):
                raise _still_observing(node)
            found[node] = params
    return found


def _still_observing(node: Node) -> ModelError:
    return ModelError(
        f"The range of the fake-quantizer {node.path or node.name} still changes as the model runs. "
        "If the model was traced, apply disable_observer before tracing it."
    )


def _unfuse(program: Program, node: Node) -> None:
    """Replace torch's op that observes and quantizes at once. It is run once, to learn its qparams."""
    arguments = [_data(program, value) for value in node.inputs[1:]]
    if any(item is ... for item in arguments) or arguments[0].item():
        raise _still_observing(node)
    off, on, *buffers = (tensor.detach().cpu().clone() for tensor in arguments[:6])
    low, high, axis, per_row, symmetric = arguments[7:]
    result = node.inputs[0]
    if on.item():
        min_val, max_val, scale, zero_point = buffers
        rows = torch.zeros(min_val.numel(), 1)
        torch.fused_moving_avg_obs_fake_quant(
            rows, off, on, min_val, max_val, scale, zero_point, 0.0, low, high, 0, per_row, symmetric
        )
        result = FakeQuantParams(scale, zero_point, low, high, axis if per_row else None).emit(
            Builder(node), result
        )
    node.replace_with(result)


def _data(program: Program, value: Value) -> Any:
    return program.state[value.node.attrs["path"]].value if value.node.kind == GET_STATE else constant(value)


def _read(program: Program, node: Node) -> FakeQuantParams | None:
    """None if the settings are computed at run time."""
    assert node.signature is not None
    data = {name: _data(program, node.arg(name)) for name in list(node.signature.positions)[1:]}
    if any(item is ... for item in data.values()):
        return None
    scale = torch.as_tensor(data["scale"]).detach().float().cpu().reshape(-1).clone()
    zero_point = torch.as_tensor(data["zero_point"]).detach().cpu().reshape(-1).clone()
    if zero_point.is_floating_point():
        return None
    return FakeQuantParams(scale, zero_point.int(), data["quant_min"], data["quant_max"], data.get("axis"))
