"""Random rows with a layer's statistics, on which passes measure its error.

Real rows would put the user's data into a prepared model's file.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from ..ir import Node
from ..ops import geometry
from ..ops.channel_axes import is_dynamic_linear, is_linear, is_plain_layer
from ..program import Program
from ..quant.statistics import ChannelStats, Statistics, operand_key

_ROWS = 128
# The patches of a layer with this many values in each take 8 MiB.
_WIDEST_PATCH = 2**14
_TINY = 1e-30


def of_layers(
    program: Program, statistics: Statistics, states: Mapping[str, Mapping[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """The name and rows of each profiled layer. ``states`` is what the profiler of each operand recorded."""
    for name, node in program.named_nodes().items():
        key, shapes = operand_key(name, 0), statistics.shapes.get(name)
        if (stats := statistics.channel_stats.get(key)) is None or shapes is None:
            continue
        if is_dynamic_linear(node):
            yield name, _rows_like(stats, states[key])
        elif is_plain_layer(node) and not is_linear(node):
            if node.const("weight")[0].numel() * node.const("groups") <= _WIDEST_PATCH:
                yield name, _patches_like(stats, node, shapes.input_shape)


def _rows_like(stats: ChannelStats, state: Mapping[str, Tensor]) -> Tensor:
    """A linear layer's typical rows, as one outlier row can decide the mean and the power of the profile.

    Their power is the geometric mean of the real rows', and each channel has its usual fraction of that.
    """
    rows = _normal(stats, min(int(state["sums"][0, 0]), _ROWS), 1)[..., 0]
    if "log_power" in state:
        count = state["shares"].sum().clamp(min=1)
        typical = state["shares"] / count * (state["log_power"] / count).exp()
        rows *= (typical / stats.power.clamp(min=_TINY)).sqrt().float()
    return rows.clamp(stats.low, stats.high)


def _patches_like(stats: ChannelStats, conv: Node, input_shape: tuple[int, ...]) -> Tensor:
    """A convolution's patches, with zeros for the taps that lie in its padding."""
    windows, generator = geometry.windows(conv), torch.Generator().manual_seed(0)
    inside = torch.ones(_ROWS, 1, dtype=torch.bool)
    for window, size in zip(windows, input_shape[-len(windows) :], strict=True):
        places = (size + 2 * window.padding - window.span) // window.stride + 1
        starts = torch.randint(max(places, 1), (_ROWS, 1, 1), generator=generator) * window.stride
        taps = starts + torch.arange(0, window.span, window.dilation) - window.padding
        inside = (inside.unsqueeze(2) & (taps >= 0) & (taps < size)).flatten(1)
    patches = _normal(stats, _ROWS, inside.shape[1]).clamp(stats.low[:, None], stats.high[:, None])
    return (patches * inside.unsqueeze(1)).flatten(1)


def image_like(stats: ChannelStats, size: int) -> Tensor:
    """A square image without a batch axis."""
    pixels = _normal(stats, size * size, 1)[..., 0].clamp(stats.low, stats.high)
    return pixels.t().reshape(-1, size, size)


def _normal(stats: ChannelStats, rows: int, taps: int) -> Tensor:
    """(row, channel, tap). The seed is fixed, so equal statistics give equal rows."""
    shape, generator = (rows, len(stats.mean), taps), torch.Generator().manual_seed(0)
    noise = torch.randn(shape, dtype=torch.float32, generator=generator)
    return stats.mean[:, None] + stats.variance.sqrt()[:, None] * (noise - noise.mean(0))
