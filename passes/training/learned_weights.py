"""Follows each fake-quantized weight, with its learned scales, to the layer that uses it.

A weight reaches its layer as a view of the quantized tensor, so a tensor of each element's scale,
viewed alike, tells the layer's scales. Folding a batch norm then multiplies each output channel by
a gain, which leaves the integers as they are and multiplies the scale.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..backend.target import Target
from ..ir import Constant, Node, constant
from ..ops import channel_axes, geometry, kinds, table
from ..ops.definition import Op
from ..ops.traits import Trait
from ..program import Program
from ..quant.precision import Scheme
from .fake_quantize_ops import FakeQuantParams
from .torch_idioms import fold_arithmetic

_QSCHEMES = (
    (torch.per_tensor_affine, torch.per_tensor_symmetric),
    (torch.per_channel_affine, torch.per_channel_symmetric),
)


class Learned(nn.Module):
    """Takes an observer's place, and gives the qparams that training found. Weights have no ``top``."""

    def __init__(
        self, scale: Tensor, zero_point: Tensor, top: int | None = None, axis: int | None = None
    ) -> None:
        super().__init__()
        self.scale, self.zero_point, self.quant_max = scale, zero_point, top
        self.dtype = torch.qint8 if top is None else torch.quint8
        self.qscheme = _QSCHEMES[axis is not None][not zero_point.any()]
        if axis is not None:
            self.ch_axis = axis

    def forward(self, x: Tensor) -> Tensor:
        return x

    @torch.jit.export
    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        return self.scale, self.zero_point


@dataclass
class _FakeQuantized:
    """Values, with the scale and signed zero point of each. A negative scale means negated integers."""

    values: Tensor
    scale: Tensor
    zero_point: Tensor


class LearnedWeights:
    def __init__(self) -> None:
        self._by_storage: dict[int, _FakeQuantized] = {}
        self._by_layer: dict[Node, _FakeQuantized] = {}

    def fold(self, quantizer: Node, params: FakeQuantParams) -> None:
        """Fold a constant's fake-quantizer, and any division by constant gains after it."""
        values = params.apply(constant(quantizer.inputs[0]).detach()).contiguous()
        along = [-1 if axis == params.axis else 1 for axis in range(values.dim())]
        scale, zero_point = (x.view(along).expand_as(values) for x in (params.scale, params.zero_point))
        last, users = quantizer, quantizer.output.users
        if [(user.kind, len(user.inputs)) for user in users] == [("aten::div", 2)]:
            gain = constant(users[0].inputs[1])
            if isinstance(gain, Tensor) and torch.broadcast_shapes(gain.shape, values.shape) == values.shape:
                last, values, scale = users[0], (values / gain.detach()).contiguous(), scale / gain.detach()
        last.replace_with(Constant(values))
        if last is not quantizer:
            quantizer.erase()
        if params.fits_8_bits:
            signed = (zero_point + (params.unsigned_shift - 128)).to(torch.int8).contiguous()
            self._by_storage[_storage(values)] = _FakeQuantized(values, scale.contiguous(), signed)

    def attach(self, program: Program) -> None:
        """Note each layer's scales by output channel. Call this before anything is folded into layers."""
        for layer in program.walk():
            weight = layer.const("weight") if table.has(layer, Trait.LAYER) else None
            if isinstance(weight, Tensor) and (whole := self._by_storage.get(_storage(weight))):
                view = (weight.size(), weight.stride(), weight.storage_offset())
                parts = (part.as_strided(*view) for part in (whole.values, whole.scale, whole.zero_point))
                self._by_layer[layer] = _FakeQuantized(*(_rows(layer, part) for part in parts))
                fold_arithmetic(layer)

    def observer(self, layer: Node, op_def: Op, target: Target) -> Learned | str:
        """An observer that gives the weight the integers that it was trained with, or why none can."""
        if (old := self._by_layer.get(layer)) is None:
            return "training did not round its weight to 8 bits"
        new = _rows(layer, layer.const("weight"))
        gain = (new * old.values).sum(1).div(old.values.square().sum(1)).nan_to_num(1.0)
        scale, zero_point = old.scale[:, 0] * gain, old.zero_point[:, 0].long()
        zero_point, scale = torch.where(scale < 0, -zero_point, zero_point), scale.abs()
        scale = torch.where(new.any(1) & (scale > 0), scale, old.scale[:, 0].abs())
        qvalues = new / scale[:, None] + zero_point[:, None]
        if (qvalues - qvalues.round().clamp(-128, 127)).abs().max() > 0.01 or zero_point.max() > 127:
            return "its learned weight scales do not fit one per output channel"
        limits = target.weight_limits(op_def.name, Scheme.STATIC)
        if limits.symmetric and zero_point.any():
            return f"the {target.name} target takes only symmetric weights"
        if torch.allclose(scale, scale[0], rtol=1e-5, atol=0) and bool((zero_point == zero_point[0]).all()):
            return Learned(scale[:1], zero_point[:1])
        if not limits.channel_scales:
            return f"the {target.name} target takes one scale for the whole weight"
        if layer.kind not in kinds.TRANSPOSED_CONVOLUTIONS:
            return Learned(scale, zero_point, axis=0)
        if not target.lowers:
            return f"the {target.name} target keeps one scale for a transposed convolution"
        # It will be rewritten as a convolution with one output channel for each phase of the stride.
        phases = math.prod(geometry.per_axis(layer, "stride"))
        return Learned(scale.repeat_interleave(phases), zero_point.repeat_interleave(phases), axis=0)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _rows(layer: Node, like_weight: Tensor) -> Tensor:
    rows = channel_axes.by_output_channel(layer, like_weight)
    return rows.reshape(len(rows), -1)
