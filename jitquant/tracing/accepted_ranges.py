"""Finds the range that a module demands of a number, as in ``if len(x) > 512: raise``.

The tracer cannot see Python compare such a number. So the limit is found by bisection: the module is run
with other values forced in, until the last one that it accepts is known.
"""

import math
from collections.abc import Callable

import numpy as np

FAR_INTEGER, FAR_FLOAT = 2**24, 1e30
_NEIGHBOURS = 8

# Whether the module accepts a value. None means that it neither raises nor runs as before.
Accepts = Callable[[float], bool | None]


def range_of(value: float, accepts: Accepts) -> tuple[float, float] | None:
    """The lowest and the highest accepted values, or None if they form no simple range."""
    far = FAR_FLOAT if isinstance(value, float) else FAR_INTEGER
    low, high = (_limit(value, sign * far, accepts) for sign in (-1, 1))
    return None if low is None or high is None or (low, high) == (-math.inf, math.inf) else (low, high)


def _limit(value: float, far: float, accepts: Accepts) -> float | None:
    if accepts(far) is not False:
        return math.copysign(math.inf, far)
    is_float = isinstance(value, float)
    rank_of, number_at = (_rank_of_float, _float_at) if is_float else (int, int)
    inside, outside = rank_of(value), rank_of(far)
    while abs(outside - inside) > 1:
        middle = (inside + outside) // 2
        if (is_accepted := accepts(number_at(middle))) is None:
            return None
        inside, outside = (middle, outside) if is_accepted else (inside, middle)
    # A test such as `length % 8` has edges too, but takes numbers beyond them.
    step = outside - inside
    beyond = [number_at(outside + step * count) for count in range(1, _NEIGHBOURS + 1)]
    beyond += [number_at(inside) + step * abs(value) * count for count in (1, 2, 3) if value]
    return None if any(map(accepts, beyond)) else number_at(inside)


def _rank_of_float(number: float) -> int:
    """A float32's rank among all float32 values, so that bisection takes 32 steps at most."""
    rank = int(np.float32(abs(number)).view(np.int32))
    return -rank if number < 0 else rank


def _float_at(rank: int) -> float:
    return math.copysign(float(np.int32(abs(rank)).view(np.float32)), rank)
