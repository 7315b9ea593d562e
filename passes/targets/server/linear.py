"""Linear layers, as 1x1 convolutions over a column of rows, which beat both libraries' GEMMs on AVX2."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ...backend import input_checks
from ...backend.match import Match
from ...backend.per_row import Rows, epilogue, unless_one_row
from ...backend.reference_target import RELU
from ...backend.target import Kernel
from ...ir import Value, signatures, types
from ...quant.precision import Scheme
from ...quant.qparams import QMAX, QParams
from ..engines.layers import half_linear
from . import conversions, packed_weights
from .matmul import pointwise_weight
from .onednn import ACTIVATION_TAILS, ASYMMETRIC, Filter, OneDNN, packed, parts_of

_UNIT_QPARAMS = QParams(1.0, 0)


def kernels(onednn: OneDNN, fused: Kernel | None) -> dict[tuple[str, Scheme], Kernel]:
    """The linear kernels. ``fused`` is fbgemm's dynamic one, if the result may use quantized dtypes."""
    static, dynamic = partial(_static, onednn), partial(_dynamic, onednn, fused)
    tails = (*ACTIVATION_TAILS, ("gelu",))
    return {
        ("linear", Scheme.FLOAT16): Kernel("quantized::linear_dynamic_fp16", _half, tails=RELU),
        ("linear", Scheme.STATIC): Kernel(onednn.op, static, [ASYMMETRIC], tails, float_output=True),
        ("linear", Scheme.DYNAMIC): Kernel(onednn.op, dynamic, [ASYMMETRIC], RELU),
    }


def _static(onednn: OneDNN, match: Match) -> Value:
    conversions.check_source(match.x)
    filter_ = Filter.pointwise(*parts_of(match)).on(match.inputs[0].qparams)
    activation = next(iter(match.tail), None)
    if activation is not None and activation.kind == "aten::gelu":
        return _with_gelu(match, filter_, activation.const("approximate"))
    image = match.build.inline(_as_image, match.x)
    y = onednn.convolve(match, image, filter_, packed(match, image, filter_), activation, match.output)
    return match.build.inline(_as_rows, y, match.x)


def _with_gelu(match: Match, filter_: Filter, approximation: str) -> Value:
    """The layer and its GELU as a matmul, which alone has that post-op."""
    build, matrix = match.build, parts_of(match)[0]
    weight = match.packer.pack(build, "onednn::qlinear_prepack", matrix, None, on_load=True)
    layer = (weight, filter_.gain.float(), torch.zeros(len(matrix), dtype=torch.int64), filter_.bias.float())
    output = (*match.output_args, None) if match.output else (1.0, 0, torch.float32)
    flat = build.inline(_as_matrix, match.x)
    y = build.op("onednn::qlinear_pointwise", flat, 1.0, 0, *layer, *output, "gelu", [], approximation)
    return build.inline(_shaped_like, y, match.x)


def _dynamic(onednn: OneDNN, fused: Kernel | None, match: Match) -> Value | Sequence[Value]:
    """A dynamic layer. Where one range will do, fbgemm's fused kernel beats quantizing op by op."""
    build, is_per_row = match.build, match.request.precision.is_per_row
    if fused is not None and not is_per_row:
        return fused.emit(match)
    input_checks.require_float32(build, match.node.inputs[0])
    if fused is None:
        return _per_row(onednn, None, match) if is_per_row else _per_tensor(onednn, match)
    weight = match.packer.tensor(match.weights[0], "as_qint8")
    holder = match.packer.hold(build, packed_weights.Dynamic, weight)
    return unless_one_row(match, partial(_per_row, onednn, holder), _pack_in(match, holder, "for_one_row"))


def _half(match: Match) -> Value:
    weight = match.packer.tensor(match.weights[0], "dequantize")
    holder = match.packer.hold(match.build, packed_weights.Half, weight, match.bias)
    return half_linear(match, _pack_in(match, holder, "packed"))


def _pack_in(match: Match, holder: Value, name: str) -> Value:
    """A holder's attribute that is a weight packed for fbgemm."""
    prepack = signatures.find("quantized::linear_prepack")
    assert prepack is not None
    return match.build.attribute(holder, name, prepack.returns[0].type)


def _per_row(onednn: OneDNN, holder: Value | None, match: Match) -> Value:
    rows = Rows.of(match.build, match.node.inputs[0], match.request.precision.is_rotated)
    qvalues = conversions.truncate(match.build, _scaled_for_truncation(match, rows))
    return rows.restore(match, _matmul(onednn, holder, match, qvalues, rows.qparams))


def _per_tensor(onednn: OneDNN, match: Match) -> Value:
    build, x = match.build, match.build.op("aten::detach", match.node.inputs[0])
    chosen = build.inline(_choose_qparams, x, match.request.reduce_range)
    scale, zero_point = build.node("prim::TupleUnpack", [chosen], [types.FLOAT, types.INT]).outputs
    scaled = build.op("aten::clamp_", build.inline(_in_steps_and_a_half, x, scale, zero_point), 0, QMAX)
    y = _matmul(onednn, None, match, conversions.truncate(build, scaled), _UNIT_QPARAMS)
    y = build.op("aten::sub_.Tensor", y, match.packer.tensor(match.weights[0], "row_sums"), alpha=zero_point)
    return epilogue(match, build.op("aten::mul_.Scalar", y, scale))


def _matmul(onednn: OneDNN, holder: Value | None, match: Match, rows: Value, qparams: QParams) -> Value:
    """Quantized rows times the weight, in float and without the bias."""
    build, (matrix, scale, _) = match.build, parts_of(match)
    filter_ = Filter.pointwise(matrix, scale, torch.zeros(len(matrix))).on(qparams)
    image = build.inline(_as_image, rows)
    weight = pointwise_weight(build, holder) if holder else packed(match, image, filter_)
    return build.inline(_as_rows, onednn.convolve(match, image, filter_, weight), rows)


def _scaled_for_truncation(match: Match, rows: Rows) -> Value:
    """The rows' unrounded quantized values plus 0.5, so that truncating rounds them."""
    # Torch vectorizes an op only if at most one operand is constant along the row.
    build, scale, width = match.build, rows.qparams.scale, parts_of(match)[0].shape[1]
    if rows.low is None:
        middle = match.packer.once(
            ("middle", width), lambda: torch.full([width], rows.qparams.zero_point + 0.5)
        )
        return build.op("aten::addcdiv", middle, rows.x, rows.span, value=1 / scale)
    origin = build.op("aten::sub.Tensor", rows.low, rows.span, alpha=scale / 2)
    shifted = build.op("aten::sub.Tensor", rows.x, origin)
    gain = build.op("aten::div.Tensor", torch.tensor(1 / scale), rows.span)
    return build.op("aten::mul_.Tensor", shifted, gain)


def _choose_qparams(x: Tensor, reduce_range: bool) -> tuple[float, int]:
    return torch._choose_qparams_per_tensor(x, reduce_range) if x.numel() > 0 else (1.0, 0)


def _in_steps_and_a_half(x: Tensor, scale: float, zero_point: int) -> Tensor:
    return x.mul(1 / scale).add_(zero_point + 0.5)


def _as_image(x: Tensor) -> Tensor:
    return x.reshape(1, -1, 1, x.size(-1)).permute(0, 3, 1, 2)


def _as_rows(image: Tensor, like: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).view(list(like.size()[:-1]) + [image.size(1)])


def _as_matrix(x: Tensor) -> Tensor:
    return x.reshape(-1, x.size(-1)).contiguous()


def _shaped_like(matrix: Tensor, like: Tensor) -> Tensor:
    return matrix.reshape(list(like.size()[:-1]) + [matrix.size(1)])
