"""Makes inputs of other shapes and values from an example. The module may well refuse some of them."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .entry_points import Arguments
from .recording import tensors_of, with_tensors

# A longer axis is halved instead, as doubling an image's sides takes four times as long.
_MAX_DOUBLED = 256


def variations(example: Arguments) -> Iterator[tuple[Arguments, list[Arguments]]]:
    """Each variation, with fallbacks for a module that refuses it.

    Axes of equal length change together, as a mask must follow its tokens. A fallback changes only one.
    """
    axes: dict[int, set[int]] = defaultdict(set)
    for tensor in tensors_of(example):
        for axis, size in enumerate(tensor.shape):
            axes[size].add(axis)
    for size in sorted(axes.keys() - {0}):
        far = 2 * size if size <= _MAX_DOUBLED else size // 2
        for new in [2, 3] if size == 1 else sorted({1, size - 1, far}):
            apart = [_resized(example, size, new, axis) for axis in axes[size] if len(axes[size]) > 1]
            yield _resized(example, size, new), apart
    yield from ((arguments, []) for arguments in _of_values(example))


def _resized(example: Arguments, size: int, new: int, only_axis: int | None = None) -> Arguments:
    def resize(x: Tensor) -> Tensor:
        for axis in range(x.dim()):
            if x.size(axis) == size and only_axis in (None, axis):
                x = x.index_select(axis, torch.arange(new) % size)
        return x

    return _changed(example, resize)


def _of_values(example: Arguments) -> Iterator[Arguments]:
    tensors = tensors_of(example)
    if any(x.is_floating_point() for x in tensors):
        for factor in (-4.0, 0.25):
            yield _changed(example, lambda x, factor=factor: x * factor if x.is_floating_point() else x)
    # Any of these may be a mask, which the example may happen to leave empty or full.
    for mask in (x for x in tensors if not x.is_floating_point() and x.dim() and x.numel()):
        padded = mask.clone()
        padded[..., (mask.size(-1) + 1) // 2 :] = 0
        for other in (padded, torch.ones_like(mask)):
            if not torch.equal(other, mask):
                yield with_tensors(example, (other if x is mask else x for x in tensors))


def _changed(example: Arguments, change: Callable[..., Tensor]) -> Arguments:
    return with_tensors(example, map(change, tensors_of(example)))
