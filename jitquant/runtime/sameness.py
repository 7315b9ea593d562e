"""Tells whether a front end's float module gives the results of the module that it was read from."""

from typing import Any

import torch
from torch import Tensor

from ..metrics import thresholds
from ..metrics.outputs import leaves
from ..passes.measure.noise import Noise
from .calls import describe


def difference(expected: Any, actual: Any) -> str | None:
    wanted, given = leaves("output", expected), leaves("output", actual)
    if wanted.keys() != given.keys():
        return f"it gives {len(given)} tensor(s) where the module gives {len(wanted)}"
    for name, want in wanted.items():
        got = given[name]
        if (want.shape, want.dtype) != (got.shape, got.dtype):
            return f"its {name} is {describe(got)} where the module's is {describe(want)}"
        if not _is_same(want, got):
            return f"its {name} has other values than the module's"
    return None


def _is_same(want: Tensor, got: Tensor) -> bool:
    if not want.is_floating_point():
        return torch.equal(want, got)
    required = thresholds.SAME_OPS if want.itemsize > 2 else thresholds.SAME_OPS_IN_16_BITS
    return Noise.between(want, got).sqnr >= required
