"""How time and accuracy are measured, in every suite."""

import math
import statistics
import timeit
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from jitquant.runtime.timers import time_interleaved

from .tables import Timing


def timing_of(seconds: Sequence[float]) -> Timing:
    """The median of the rounds, and their 10th and 90th percentiles, in milliseconds."""
    deciles = statistics.quantiles(seconds, n=10, method="inclusive")
    return {key: round(1e3 * deciles[index], 3) for key, index in (("median", 4), ("low", 0), ("high", 8))}


def timings(functions: Mapping[str, Callable[[], object]], rounds: int, calls: int) -> dict[str, Timing]:
    """In each round every function takes a turn, and counts with the median of its ``calls``."""

    def turn(function: Callable[[], object]) -> float:
        return statistics.median(timeit.repeat(function, repeat=calls, number=1))

    times = time_interleaved([partial(turn, function) for function in functions.values()], rounds + 1)
    # The first round only warms up.
    return {name: timing_of(own[1:]) for name, own in zip(functions, times, strict=True)}


def accuracy(pairs: Iterable[tuple[Tensor, Tensor]], are_logits: bool) -> dict[str, float]:
    """How near the second output of each pair is to the first, which is the float model's."""
    sums: Counter[str] = Counter()
    for pair in pairs:
        expected, actual = (x.flatten(0, -2) for x in pair)
        if are_logits:
            # Softmax ignores an offset, which would count as signal.
            expected, actual = (x - x.mean(1, keepdim=True) for x in (expected, actual))
            wanted, given = expected.log_softmax(1), actual.log_softmax(1)
            by_row = {"kl": wanted.exp() * (wanted - given), "agreement": wanted.argmax(1) == given.argmax(1)}
        else:
            by_row = {"cosine": torch.cosine_similarity(expected, actual)}
        terms = {**by_row, "signal": expected.square(), "noise": (actual - expected).square()}
        sums.update({name: float(x.sum()) for name, x in terms.items()}, rows=len(expected))
    sqnr = 10 * math.log10(sums["signal"] / sums["noise"])
    return {"sqnr": round(sqnr, 2), **{name: round(sums[name] / sums["rows"], 6) for name in by_row}}


def megabytes(files: Iterable[Path]) -> float:
    return round(sum(file.stat().st_size for file in files) / 1e6, 1)
