"""Weights that are packed on load, so that no input shape makes torch reorder them slowly.

With VNNI, or with AVX-512 even without it, oneDNN picks a convolution's weight layout from the input's shape.
Given another layout, torch reorders the weight on every call. Between most blocked layouts it does so
quickly, but to or from blocks of three vectors it takes a hundred times the convolution's own time.
So on such a CPU a pointwise layer runs as a matmul, which keeps one layout, and any other gets
a plain weight, which is quick to reorder, unless its input has the shape that it was packed for.

These classes are compiled by TorchScript, and saved with the result.
"""

import torch
from torch import Tensor

# Stride, padding, dilation and groups.
Geometry = tuple[list[int], list[int], list[int], int]

_ALWAYS_STABLE_OUTPUTS = 32


def may_change_layout(levels: Tensor, groups: int) -> bool:
    """Whether a group has enough outputs to get blocks of three vectors on any CPU."""
    return len(levels) // groups > _ALWAYS_STABLE_OUTPUTS


def _has_vnni() -> bool:
    """oneDNN pads a matrix to whole blocks only for the kernels that also pick layouts by shape."""
    packed = torch.ops.onednn.qlinear_prepack(torch.zeros(33, 33, dtype=torch.int8), None)
    return bool(torch.ops.mkldnn._nbytes(packed) > 33 * 33)


def _has_wide_vectors() -> bool:
    """oneDNN pads a depthwise filter to whole vectors, of 8 channels or, with AVX-512, of 16."""
    packed = _pack(torch.zeros(24, 1, 3, 3, dtype=torch.int8), ([1, 1], [1, 1], [1, 1], 24), None)
    return bool(torch.ops.mkldnn._nbytes(packed) >= 32 * 9)


def _pack(levels: Tensor, geometry: Geometry, shape: list[int] | None) -> Tensor:
    stride, padding, dilation, groups = geometry
    scales = torch.ones(levels.size(0))
    packed: Tensor = torch.ops.onednn.qconv_prepack(
        levels, scales, 1.0, 0, stride, padding, dilation, groups, shape
    )
    return packed


def _pack_pointwise(levels: Tensor, geometry: Geometry, is_matrix: bool) -> Tensor:
    if is_matrix:
        packed: Tensor = torch.ops.onednn.qlinear_prepack(levels.flatten(1), None)
        return packed
    return _pack(levels, geometry, None)


class Windowed:
    """The weight of a convolution that is no matrix product."""

    def __init__(self, state: tuple[Tensor, Geometry, list[int] | None]) -> None:
        self.levels, self.geometry, self.shape = state
        self.packed = _pack(self.levels, self.geometry, self.shape)
        wide_vectors = (self.levels.size(0) // self.geometry[3] + 15) // 16
        is_pointwise = self.levels[0, 0].numel() == 1
        escapes = _has_wide_vectors() and not is_pointwise and wide_vectors % 3 != 0
        self.is_steady = escapes or not _has_vnni()

    def __getstate__(self) -> tuple[Tensor, Geometry, list[int] | None]:
        return self.levels, self.geometry, self.shape

    def for_shape(self, shape: list[int]) -> Tensor:
        usual = self.shape
        if self.is_steady or (usual is not None and shape == usual):
            return self.packed
        # The kernel runs a sequence as an image of one row.
        return (self.levels.unsqueeze(2) if self.levels.dim() == 3 else self.levels).to_mkldnn()


class Pointwise:
    """The weight of a linear layer, or of a convolution with one tap, one group and no padding."""

    def __init__(self, state: tuple[Tensor, Geometry]) -> None:
        self.levels, self.geometry = state
        self.is_matrix = _has_vnni()
        self.packed = _pack_pointwise(self.levels, self.geometry, self.is_matrix)

    def __getstate__(self) -> tuple[Tensor, Geometry]:
        return self.levels, self.geometry


class Dynamic:
    """A linear layer's qint8 weight, packed as ``Pointwise`` does and also for fbgemm's fused kernel.

    It keeps no plain copy, as fbgemm can unpack its own.
    """

    def __init__(self, state: tuple[Tensor]) -> None:
        (weight,) = state
        self.for_one_row = torch.ops.quantized.linear_prepack(weight, None)
        self.is_matrix = _has_vnni()
        levels = weight.int_repr()[:, :, None, None]
        self.packed = _pack_pointwise(levels, ([1, 1], [0, 0], [1, 1], 1), self.is_matrix)

    def __getstate__(self) -> tuple[Tensor]:
        return (torch.ops.quantized.linear_unpack(self.for_one_row)[0],)


class Half:
    """A linear layer's float16 weight and its bias. Torch's own pack would save the weight as float32."""

    def __init__(self, state: tuple[Tensor, Tensor | None]) -> None:
        weight, bias = state
        self.packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), bias)

    def __getstate__(self) -> tuple[Tensor, Tensor | None]:
        weight, bias = torch.ops.quantized.linear_unpack_fp16(self.packed)
        return weight.half(), bias
