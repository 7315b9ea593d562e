"""Linear layers, as 1x1 convolutions over a column of rows. That beats both libraries' own GEMMs."""

import math
from functools import partial

import torch
from torch import Tensor

from ...ir import Value
from ...planning.request import Scheme
from ..match import Match
from ..reference import RELU
from ..rows import Rows
from ..target import Kernel
from . import levels
from .onednn import ACTIVATION_TAILS, ASYMMETRIC, Filter, convolve, parts_of


def kernels(per_tensor: Kernel | None) -> dict[tuple[str, Scheme], Kernel]:
    label, tails = "onednn::qconv_pointwise", (*ACTIVATION_TAILS, ("gelu",))
    return {
        ("linear", Scheme.STATIC): Kernel(label, _static, [ASYMMETRIC], tails, float_output=True),
        ("linear", Scheme.DYNAMIC): Kernel(label, partial(_dynamic, per_tensor), [ASYMMETRIC], RELU),
    }


def _static(match: Match) -> Value:
    filter_ = Filter.pointwise(*parts_of(match)).on(match.inputs[0].qparams)
    activation = next(iter(match.tail), None)
    if activation is not None and activation.kind == "aten::gelu":
        return _with_gelu(match, filter_, activation.const("approximate"))
    image = match.build.inline(_as_image, match.x)
    y = convolve(match, image, filter_, _typical_shape(match), activation, match.output)
    return match.build.inline(_as_rows, y, match.x)


def _with_gelu(match: Match, filter_: Filter, approximation: str) -> Value:
    """Only oneDNN's matmul has GELU as a post-op."""
    build, matrix = match.build, parts_of(match)[0]
    packed = match.packer.pack(build, "onednn::qlinear_prepack", matrix, None)
    weight = (packed, filter_.gain.float(), torch.zeros(len(matrix), dtype=torch.int64), filter_.bias.float())
    rounding = (*match.output_args, None) if match.output else (1.0, 0, torch.float32)
    flat = build.inline(_as_matrix, match.x)
    y = build.op("onednn::qlinear_pointwise", flat, 1.0, 0, *weight, *rounding, "gelu", [], approximation)
    return build.inline(_shaped_like, y, match.x)


def _dynamic(per_tensor: Kernel | None, match: Match) -> Value:
    """With one range for all rows, fbgemm's fused kernel is faster than quantizing op by op."""
    if per_tensor is not None and not match.request.per_row:
        result = per_tensor.emit(match)
        assert isinstance(result, Value)
        return result
    build, (matrix, scale, _) = match.build, parts_of(match)
    rows = Rows.of(build, match.node.inputs[0])
    image = build.inline(_as_image, levels.truncate(build, _levels_and_a_half(match, rows, matrix.shape[1])))
    filter_ = Filter.pointwise(matrix, scale, torch.zeros(len(matrix))).on(rows.qparams)
    y = convolve(match, image, filter_, _typical_shape(match))
    return rows.restore(match, build.inline(_as_rows, y, rows.x))


def _levels_and_a_half(match: Match, rows: Rows, width: int) -> Value:
    """Torch vectorizes an op only if at most one operand is constant along the row."""
    build, step = match.build, rows.qparams.scale
    if rows.low is None:
        middle = match.packer.once(
            ("middle", width), lambda: torch.full([width], rows.qparams.zero_point + 0.5)
        )
        return build.op("aten::addcdiv", middle, rows.x, rows.span, value=1 / step)
    shifted = build.op(
        "aten::sub.Tensor", rows.x, build.op("aten::sub.Tensor", rows.low, rows.span, alpha=step / 2)
    )
    return build.op(
        "aten::mul_.Tensor", shifted, build.op("aten::div.Tensor", torch.tensor(1 / step), rows.span)
    )


def _typical_shape(match: Match) -> list[int] | None:
    if match.run is None or not match.run.elements:
        return None
    *leading, width = match.run.input_shape
    return [1, width, math.prod(leading), 1]


def _as_image(x: Tensor) -> Tensor:
    return x.reshape(1, -1, 1, x.size(-1)).permute(0, 3, 1, 2)


def _as_rows(image: Tensor, like: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).view(list(like.size()[:-1]) + [image.size(1)])


def _as_matrix(x: Tensor) -> Tensor:
    return x.reshape(-1, x.size(-1)).contiguous()


def _shaped_like(matrix: Tensor, like: Tensor) -> Tensor:
    return matrix.reshape(list(like.size()[:-1]) + [matrix.size(1)])
