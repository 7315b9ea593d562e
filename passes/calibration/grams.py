"""Records the Gram matrix of a layer's input, which ``compensate_rounding`` works from."""

from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor, nn

from ..ir import Node
from ..ops import channel_axes, geometry
from ..quant.gram import Gram
from .aggregates import Aggregates, is_representative

# A convolution's matrix of this many rows takes 256 MiB.
_MAX_FILTER_SIZE = 8192
# A linear layer's matrix is kept in blocks of this size, so that memory and time are linear in its width.
_BLOCK = 768
_PATCHES = 512


class GramProfiler(nn.Module):
    """Sums the outer products of the rows, or image patches, that a layer's weight multiplies.

    ``sums`` has the blocks on the diagonal one below another. One that ``holds_out`` takes only the last
    quarter of each call's rows.
    """

    def __init__(self, layer: Node, holds_out: bool) -> None:
        super().__init__()
        weight = layer.const("weight")
        self.patches, self.holds_out = _PATCHES, holds_out
        self.is_convolution = weight.dim() == 4
        self.window = tuple(weight.shape[2:]) or (1, 1)
        self.dilation, self.padding, self.stride = (
            tuple(geometry.for_each_axis(layer.const(name), 2)) if self.is_convolution else (1, 1)
            for name in ("dilation", "padding", "stride")
        )
        self.width = weight[0].numel()
        self.block = self.width if self.is_convolution else min(self.width, _BLOCK)
        self.aggregates = Aggregates(fewest=self.width)

    def forward(self, x: Tensor) -> None:
        if x.numel() > 0 and not x.is_nested:
            rows = self._rows(x.detach().float())
            if self.holds_out:
                rows = rows[rows.size(0) - rows.size(0) // 4 :]
            if rows.size(0) > 0:
                held = self.aggregates.tensors
                sums = (
                    held["sums"].to(x.device) if "sums" in held else rows.new_zeros([self.width, self.block])
                )
                for index, part in enumerate(rows.split(sums.size(1), 1)):
                    size = part.size(1)
                    sums.narrow(0, index * sums.size(1), size).narrow(1, 0, size).addmm_(part.t(), part)
                held["sums"] = sums
                self.aggregates.count(rows, -1)

    def _rows(self, x: Tensor) -> Tensor:
        if self.is_convolution:
            x = F.unfold(x, self.window, self.dilation, self.padding, self.stride).transpose(-1, -2)
        rows = x.reshape(-1, self.width)
        # An odd step does not keep hitting the same columns of an image.
        rows = rows[:: rows.size(0) // self.patches // 2 * 2 + 1]
        # A few tokens are thousands of times as large as the rest, and would be all that counts.
        return rows if self.is_convolution else F.normalize(rows, dim=1)


def has_gram(layer: Node) -> bool:
    is_dense_conv = layer.kind == "aten::conv2d" and layer.const("groups") == 1
    return channel_axes.is_linear(layer) or (
        is_dense_conv and layer.const("weight")[0].numel() <= _MAX_FILTER_SIZE
    )


def read_gram(whole: Mapping[str, Tensor], held_out: Mapping[str, Tensor]) -> Gram | None:
    """The matrix in the states of a layer's two profilers."""
    if not is_representative(whole):
        return None
    # Nothing can be subtracted from a sum unless both cover the same calls.
    sums = whole["sums"]
    is_usable = (
        is_representative(held_out) and "left_out" not in whole and held_out["sums"].shape == sums.shape
    )
    rows = int(whole.get("row_count", len(sums)))
    return Gram(_blocks(sums), rows, _blocks(held_out["sums"]) if is_usable else ())


def _blocks(sums: Tensor) -> tuple[Tensor, ...]:
    return tuple(block[:, : len(block)] for block in sums.split(sums.shape[1]))
