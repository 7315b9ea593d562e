"""Random rows with a layer's statistics, on which passes measure its error where no real rows were kept."""

import torch
from torch import Tensor

from ..ir import Node
from ..ops import geometry
from ..quant.statistics import Profile
from .row_sampler import ROWS

_TINY = 1e-30


def rows_like(profile: Profile, shares: Tensor | None, count: int) -> Tensor:
    """A linear layer's rows. ``shares`` is each channel's part in a row's power, summed over rows.

    With those, a typical row is imitated. One loud row can decide the mean and the power of the profile.
    """
    gain = torch.ones(())
    if shares is not None:
        typical = shares.float() / shares.sum().clamp(min=_TINY) * profile.power.sum()
        gain = (typical / profile.power.clamp(min=_TINY)).sqrt()
    return (_normal(profile, min(count, ROWS), 1)[..., 0] * gain).clamp(profile.low, profile.high)


def patches_like(profile: Profile, conv: Node, input_shape: tuple[int, ...]) -> Tensor:
    """A convolution's patches, with zeros for the taps that lie in its padding."""
    windows, generator = geometry.windows(conv), torch.Generator().manual_seed(0)
    inside = torch.ones(ROWS, 1, dtype=torch.bool)
    for window, size in zip(windows, input_shape[-len(windows) :], strict=True):
        places = (size + 2 * window.padding - window.span) // window.stride + 1
        starts = torch.randint(max(places, 1), (ROWS, 1, 1), generator=generator) * window.stride
        taps = starts + torch.arange(0, window.span, window.dilation) - window.padding
        inside = (inside.unsqueeze(2) & (taps >= 0) & (taps < size)).flatten(1)
    patches = _normal(profile, ROWS, inside.shape[1]).clamp(profile.low[:, None], profile.high[:, None])
    return (patches * inside.unsqueeze(1)).flatten(1)


def _normal(profile: Profile, rows: int, taps: int) -> Tensor:
    """(row, channel, tap). The seed is fixed, so equal statistics give equal rows."""
    shape, generator = (rows, len(profile.mean), taps), torch.Generator().manual_seed(0)
    noise = torch.randn(shape, dtype=torch.float32, generator=generator)
    spread = (profile.power - profile.mean.square()).clamp(min=0).sqrt()
    return profile.mean[:, None] + spread[:, None] * (noise - noise.mean(0))
