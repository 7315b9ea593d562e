"""Pairs up outputs whose order or length depends on the data, so that like is compared with like.

Unmatched items are reported as an extra boolean output. It is all true in the first result, and in the second
it is true for each item that both results have.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .detections import Named, add_flags, siblings, with_detections_matched

# Two rows are one item if they differ by less than this fraction of a row's mean power.
_MAX_DISTANCE = 0.1
# Narrower rows are near some other row by chance, so they can be compared only by position.
_MIN_WIDTH = 3
_MAX_PAIRS = 2**26


def aligned(results: Sequence[tuple[Named, Named]]) -> list[tuple[Named, Named]]:
    """Two models' results for some samples, in forms that can be compared by position."""
    results = [with_detections_matched(*pair) for pair in results]
    # Where two lengths are equal by chance, the rows may still be other ones.
    axes = {
        name: next(axis for axis, size in enumerate(x.shape) if size != given[name].size(axis))
        for wanted, given in results
        for name, x in wanted.items()
        if name in given and x.dim() == given[name].dim() and x.shape != given[name].shape
    }
    for wanted, given in results:
        for parent, names in siblings(wanted).items():
            alike = defaultdict(list)
            for name in names:
                if name in axes and name in given and wanted[name].dim() == given[name].dim() > axes[name]:
                    alike[wanted[name].size(axes[name]), given[name].size(axes[name])].append(name)
            for group in alike.values():
                label = parent if len(group) > 1 else group[0]
                flags = _align_rows({name: axes[name] for name in group}, wanted, given)
                add_flags(f"{label} (where its shape changed)", flags, wanted, given)
        for name in [name for name in wanted if name in given and wanted[name].shape != given[name].shape]:
            del given[name]
    return list(results)


def _align_rows(axes: Mapping[str, int], wanted: Named, given: Named) -> Tensor:
    """Cut these outputs, which have a row for each item along ``axes``, to the items that both have."""
    for each in (wanted, given):
        each.update({name: each[name].movedim(axis, 0) for name, axis in axes.items()})
    for name in axes:
        # If another axis differs too, only the common part of each row is compared.
        sizes = map(min, wanted[name].shape[1:], given[name].shape[1:])
        shared = (slice(None), *map(slice, sizes))
        wanted[name], given[name] = wanted[name][shared], given[name][shared]
    floats = [name for name in axes if wanted[name].is_floating_point()]
    counts = [len(each[next(iter(axes))]) for each in (wanted, given)]
    if not min(counts):
        order = other = torch.arange(0)
    elif floats:
        order, other = _nearest([wanted[name] for name in floats], [given[name] for name in floats])
    else:
        rows = [torch.cat([_as_rows(each[name]).long() for name in axes], 1) for each in (wanted, given)]
        first, second = (Counter(map(tuple, x.tolist())) for x in rows)
        for name in axes:
            del wanted[name], given[name]
        return torch.arange(max(counts)) < (first & second).total()
    for name in axes:
        wanted[name], given[name] = wanted[name][order], given[name][other]
    return torch.arange(max(counts)) < min(len(order), *counts)


def _as_rows(x: Tensor) -> Tensor:
    return x.reshape(len(x), x[0].numel())


def _nearest(first: Sequence[Tensor], second: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The rows of the first outputs that are near a row of the second ones, and those rows."""
    norms = [x.double().nan_to_num(0, 0, 0).square().mean().sqrt().clamp(min=1e-30) for x in first]

    def features(outputs: Sequence[Tensor]) -> Tensor:
        rows = [_as_rows(x).double().nan_to_num(0, 0, 0) for x in outputs]
        return torch.cat([x / norm for x, norm in zip(rows, norms, strict=True)], 1).float()

    wanted, given = features(first), features(second)
    if wanted.size(1) < _MIN_WIDTH or len(wanted) * len(given) > _MAX_PAIRS:
        common = torch.arange(min(len(wanted), len(given)))
        return common, common
    distances, nearest = torch.cdist(wanted, given).min(1)
    (near,) = (distances.square() < _MAX_DISTANCE * wanted.size(1)).nonzero(as_tuple=True)
    return near, nearest[near]
