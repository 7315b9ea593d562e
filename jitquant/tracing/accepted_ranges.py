"""Finds the range that a module demands of a number, as in ``if len(x) > 512: raise``.

Python compares such a number unseen, so the limit is found by bisection: the module is run with other
answers until the last one that it accepts is known.
"""

import math
from collections.abc import Callable

import numpy as np

FAR_INTEGER, FAR_FLOAT = 2**24, 1e30
_NEIGHBOURS = 8

# Whether the module takes an answer. None says that it neither raises nor runs as before.
Accepts = Callable[[float], bool | None]


def range_of(answer: float, accepts: Accepts) -> tuple[float, float] | None:
    """The lowest and the highest answers that are accepted, or None if they form no simple range."""
    far = FAR_FLOAT if isinstance(answer, float) else FAR_INTEGER
    low, high = (_limit(answer, sign * far, accepts) for sign in (-1, 1))
    return None if low is None or high is None or (low, high) == (-math.inf, math.inf) else (low, high)


def _limit(answer: float, far: float, accepts: Accepts) -> float | None:
    if accepts(far) is not False:
        return math.copysign(math.inf, far)
    is_float = isinstance(answer, float)
    place_of, number_at = (_place_of_float, _float_at) if is_float else (int, int)
    inside, outside = place_of(answer), place_of(far)
    while abs(outside - inside) > 1:
        middle = (inside + outside) // 2
        if (is_accepted := accepts(number_at(middle))) is None:
            return None
        inside, outside = (middle, outside) if is_accepted else (inside, middle)
    # A test such as `length % 8` has edges too, but takes numbers beyond them.
    step = outside - inside
    beyond = [number_at(outside + step * count) for count in range(1, _NEIGHBOURS + 1)]
    beyond += [number_at(inside) + step * abs(answer) * count for count in (1, 2, 3) if answer]
    return None if any(map(accepts, beyond)) else number_at(inside)


def _place_of_float(number: float) -> int:
    """A float32's place among all of them, so that bisection takes 32 steps at most."""
    place = int(np.float32(abs(number)).view(np.int32))
    return -place if number < 0 else place


def _float_at(place: int) -> float:
    return math.copysign(float(np.int32(abs(place)).view(np.float32)), place)
