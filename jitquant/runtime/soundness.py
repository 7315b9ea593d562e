"""How far each output is above or below the floor that repair holds it to.

Each kind of output has a measure of its own. A margin puts them on one scale: it is the decibels by which
the noise could grow, or must shrink, for the output to be just at the floor.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from ..passes.measure.noise import Noise
from . import closeness
from .calls import Call
from .closeness import Pair

FLOOR_SQNR = 20.0
# In nats, by the least number of classes. Over a vocabulary SQNR says little, and the floor is 1% of
# perplexity. Among many labels, as an image model has, mostly the first counts, so the floor is laxer.
# Over few classes it is that of confident logits at about the floor for floats.
_FLOORS_KL = {2048: 0.01, 256: 0.03, 0: 0.1}
# Labels flip in proportion to the noise's amplitude, and about this many do at the floor for floats.
_FLOOR_FLIPS = 0.1


class Verdict(NamedTuple):
    """One output by the measure that it does worst on. ``figure`` is that measure, in words.

    ``figures`` are all the measures that were taken of it.
    """

    output: str
    margin: float
    figure: str
    figures: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.output} has {self.figure}"


def floor_kl(classes: int) -> float:
    return next(floor for least, floor in _FLOORS_KL.items() if classes >= least)


def verdicts(
    samples: Sequence[Call],
    expected: list[Any],
    actual: list[Any],
    logit_widths: Collection[int] = (),
    redrawn: list[Any] | None = None,
) -> list[Verdict]:
    """The outputs that rounding has changed, the worst first. ``redrawn`` is as for ``findings``."""
    outputs = closeness.by_output(samples, expected, actual)
    chances = closeness.by_output(samples, expected, redrawn) if redrawn else {}
    errors = {name: closeness.sample_errors(pairs) for name, pairs in outputs.items()}
    totals = {name: sum(each, Noise()) for name, each in errors.items()}
    floats = [name for name in totals if closeness.holds_floats(outputs[name])]
    loudest = max((totals[name].signal for name in floats), default=0)
    found = []
    for name, total in totals.items():
        if not total.noise or closeness.is_chance(total.noise, chances.get(name, [])):
            continue
        if name not in floats:
            measures = [_of_integers(outputs[name], total.sqnr)]
        elif total.signal and total.noise > closeness.FLOAT_ROUNDING * loudest:
            measures = list(_of_floats(outputs[name], errors[name], logit_widths))
        else:
            continue
        found.append(Verdict(name, *min(measures), tuple(figure for _, figure in measures)))
    return sorted(found, key=lambda verdict: verdict.margin)


def _of_floats(
    pairs: list[Pair], errors: list[Noise], logit_widths: Collection[int]
) -> Iterator[tuple[float, str]]:
    sqnr = sum(errors, Noise()).sqnr
    yield sqnr - FLOOR_SQNR, f"{sqnr:.1f} dB"
    count = closeness.telling_count(pairs)
    alone = sorted(error.sqnr for error in errors if error.signal)
    if count <= len(alone) and alone[count - 1] < sqnr:
        low = alone[count - 1]
        yield low - FLOOR_SQNR, f"at most {low:.1f} dB on {count} of {len(pairs)} samples"
    divergence = closeness.divergence_of(pairs, logit_widths)
    if divergence and divergence.kl:
        floor = floor_kl(pairs[0][0].shape[-1])
        yield 10 * (math.log10(floor) - math.log10(divergence.kl)), f"a KL divergence of {divergence.kl:.2g}"


def _of_integers(pairs: list[Pair], sqnr: float) -> tuple[float, str]:
    """Integers are sound as labels or as amounts. One label may flip at any precision, by a tie."""
    differing, counted = closeness.disagreement(pairs)
    flips = differing - (sum(want.numel() for want, _ in pairs) > 1)
    as_labels = 20 * math.log10(_FLOOR_FLIPS * counted / flips) if flips > 0 else math.inf
    return max(as_labels, sqnr - closeness.CLOSE_INTEGERS), f"{1 - differing / counted:.0%} agreement"
