"""Conversions between floats and quantized values held in plain ``uint8``."""

import torch

from ...backend import input_checks
from ...ir import Builder, Value
from ...quant.qparams import QMAX, QParams


def quantize(build: Builder, x: Value, qparams: QParams) -> Value:
    # The cast truncates, so adding a half makes it round.
    offset, gain = torch.tensor(qparams.zero_point + 0.5), 1 / qparams.scale
    multiply = x.made_by("aten::mul")
    if multiply and multiply.overload == "Tensor" and multiply.next is build.anchor and len(x.users) == 1:
        # A gate, or a smoothing factor, is applied in the same pass over memory.
        scaled = build.op("aten::addcmul", offset, *multiply.inputs, value=gain)
    else:
        scaled = build.op("aten::add.Tensor", offset, x, alpha=gain)
    return truncate(build, build.op("aten::clamp_", scaled, 0, QMAX))


def check_source(x: Value) -> None:
    """If a layer's input is about to be quantized, refuse the dtypes that ``quantize`` would promote."""
    if source := x.made_by("aten::quantize_per_tensor"):
        input_checks.require_float32(Builder(source), source.inputs[0])


def truncate(build: Builder, x: Value) -> Value:
    """Floats from 0 to below 256 as uint8. Torch vectorizes these two casts, but not the direct one."""
    return build.op("aten::to.dtype", build.op("aten::to.dtype", x, torch.int16), torch.uint8)


def dequantize(build: Builder, x: Value, qparams: QParams) -> Value:
    floats = build.op("aten::to.dtype", x, torch.float32)
    if qparams.zero_point:
        floats = build.op("aten::sub_.Scalar", floats, qparams.zero_point)
    return build.op("aten::mul_.Scalar", floats, qparams.scale)


def requantize(build: Builder, x: Value, current: QParams, wanted: QParams) -> Value:
    if (current.scale, current.zero_point) == (wanted.scale, wanted.zero_point):
        return x
    relative = QParams(wanted.scale / current.scale, wanted.zero_point)
    centered = dequantize(build, x, QParams(1.0, current.zero_point))
    return quantize(build, centered, relative)
