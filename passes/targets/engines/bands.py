"""Keeps a loud sample from setting the range of the others in a recurrent layer's batch.

The kernels take one range for their whole input, and cannot be rescaled row by row as a linear layer
can. So where samples differ much in size, the layer runs again for each quieter band of them, with the
louder ones set to zero. An even batch runs once, as does any batch under a qconfig.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ...backend.match import Match
from ...ir import Builder, Value, types
from ...quant.request import Scheme


def band_by_band(match: Match, kernel: Callable[[Builder, Value], list[Value]]) -> list[Value]:
    """What ``kernel`` gives for the layer's input: a sequence's outputs, if it has any, and then states."""
    build, node, x = match.build, match.node, match.node.inputs[0]
    results = kernel(build, x)
    if match.request.literal or match.request.scheme is not Scheme.DYNAMIC:
        return results
    if node.has_arg("batch_sizes"):
        owners = build.inline(_owners_in_packed, node.arg("batch_sizes"))
    else:
        owners = build.inline(_owners, x, node.arg("batch_first") if node.has_arg("batch_first") else True)
    bands = build.inline(_quieter_bands, x, owners)

    def improve(build: Builder, index: Value, so_far: list[Value]) -> list[Value]:
        samples = build.node("aten::__getitem__", [bands, index], [types.TENSOR]).output
        rows = build.inline(_rows_of, samples, owners)
        again = kernel(build, build.op("aten::where.ScalarOther", rows, x, 0.0))
        masks = [build.op("aten::unsqueeze", samples, 1)] * len(again)
        if node.has_arg("params"):
            masks[0] = rows
        return [build.op("aten::where.self", *three) for three in zip(masks, again, so_far, strict=True)]

    return build.repeat(build.node("aten::len", [bands], [types.INT]).output, results, improve)


def _owners(x: Tensor, batch_first: bool) -> Tensor:
    """The sample that each row belongs to."""
    axis = 0 if batch_first else 1
    if x.dim() < 2 or x.size(axis) < 2:
        return torch.empty(0, dtype=torch.int64)
    samples = torch.arange(x.size(axis))
    return (samples.unsqueeze(1) if batch_first and x.dim() == 3 else samples).expand(x.size()[:-1])


def _owners_in_packed(batch_sizes: Tensor) -> Tensor:
    samples = torch.arange(int(batch_sizes.max())).expand(len(batch_sizes), -1)
    return samples.masked_select(samples < batch_sizes.unsqueeze(1))


def _quieter_bands(x: Tensor, owners: Tensor) -> list[Tensor]:
    """Masks of the samples whose peaks are under an eighth of the highest in the mask before."""
    bands: list[Tensor] = []
    if owners.numel() > 0:
        rows = x.detach().abs().amax(-1).flatten()
        if float(rows.min()) * 8 < float(rows.max()):
            peaks = rows.new_zeros([int(owners.max()) + 1]).scatter_reduce(0, owners.flatten(), rows, "amax")
            quiet = (peaks > 0) & (peaks * 8 < peaks.max())
            while bool(quiet.any()):
                bands.append(quiet)
                quiet = quiet & (peaks * 8 < peaks[quiet].max())
    return bands


def _rows_of(samples: Tensor, owners: Tensor) -> Tensor:
    return samples[owners].unsqueeze(-1)
