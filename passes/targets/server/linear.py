"""Linear layers, as 1x1 convolutions over a column of rows. That beats both libraries' own GEMMs."""

import math
from functools import partial

import torch
from torch import Tensor

from ...ir import Value
from ...numerics import LEVELS
from ...planning.request import Scheme
from .. import rows
from ..match import Match
from ..reference import RELU
from ..target import Kernel
from . import levels
from .onednn import ACTIVATION_TAILS, ASYMMETRIC, Filter, convolve, parts_of

# Below this many multiply-adds, oneDNN's set-up takes longer than fbgemm's whole call.
_SMALL_MACS = 4_000_000


def kernels(small: Kernel | None) -> dict[tuple[str, Scheme], Kernel]:
    label, tails = "onednn::qconv_pointwise", (*ACTIVATION_TAILS, ("gelu",))
    return {
        ("linear", Scheme.STATIC): Kernel(label, _static, [ASYMMETRIC], tails, float_output=True),
        ("linear", Scheme.DYNAMIC): Kernel(label, partial(_dynamic, small), [ASYMMETRIC], RELU),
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


def _dynamic(small: Kernel | None, match: Match) -> Value:
    """Each row gets its own range, which costs no more here than one range for all."""
    matrix, scale, _ = parts_of(match)
    is_small = match.run is not None and match.run.elements * matrix.shape[1] < _SMALL_MACS
    if small is not None and not match.request.per_row and (is_small or match.request.literal):
        result = small.emit(match)
        assert isinstance(result, Value)
        return result
    build, x = match.build, match.build.op("aten::detach", match.node.inputs[0])
    low, span = rows.ranges(build, x)
    scaled = build.inline(_scaled_rows, x, low, span, torch.tensor(float(LEVELS)), 0.5 / LEVELS)
    image = build.inline(_as_image, levels.truncate(build, scaled))
    filter_ = Filter.pointwise(matrix, scale / LEVELS, torch.zeros(len(matrix)))
    y = build.inline(_as_rows, convolve(match, image, filter_, _typical_shape(match)), x)
    return rows.restore(match, y, low, span)


def _typical_shape(match: Match) -> list[int] | None:
    if match.run is None or not match.run.elements:
        return None
    *leading, width = match.run.input_shape
    return [1, width, math.prod(leading), 1]


def _scaled_rows(x: Tensor, low: Tensor, span: Tensor, top: Tensor, half_step: float) -> Tensor:
    """Levels plus a half. Two passes beat one addcmul, which torch vectorizes for one row scalar only."""
    return (x - torch.sub(low, span, alpha=half_step)).mul_(torch.div(top, span))


def _as_image(x: Tensor) -> Tensor:
    return x.reshape(1, -1, 1, x.size(-1)).permute(0, 3, 1, 2)


def _as_rows(image: Tensor, like: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).reshape(list(like.size()[:-1]) + [image.size(1)])


def _as_matrix(x: Tensor) -> Tensor:
    return x.reshape(-1, x.size(-1)).contiguous()


def _shaped_like(matrix: Tensor, like: Tensor) -> Tensor:
    return matrix.reshape(list(like.size()[:-1]) + [matrix.size(1)])
