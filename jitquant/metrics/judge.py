"""Judges outputs against a tolerance.

Each kind of output has a metric of its own. A margin puts them on one scale: it is the decibels by which the
noise could grow, or must shrink, for the output to be just within the tolerance.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..passes.measure.noise import Noise
from . import thresholds
from .output_error import Errors, OutputError
from .thresholds import Tolerance

# A few values may all be near zero by chance.
_FEW_VALUES = 16
_NOISE_OVER_CHANCE = 4.0


class Verdict(NamedTuple):
    """``figures`` describe each of an output's metrics, and ``figure`` is the one to show first."""

    output: str
    margin: float
    figure: str
    figures: tuple[str, ...] = ()

    @property
    def is_met(self) -> bool:
        return self.margin >= 0

    def __str__(self) -> str:
        return f"{self.output} has {self.figure}"


def verdicts(errors: Errors, tolerance: Tolerance, chance: Errors | None = None) -> list[Verdict]:
    """The outputs that have changed, the worst first.

    ``chance`` is the run-to-run error of a random model. An output with a similar error is left out.
    """
    largest = max((error.noise.signal for error in errors.values() if error.is_float), default=0)
    found = []
    for name, error in errors.items():
        noise = error.noise.noise
        random_noise = chance[name].noise.noise if chance and name in chance else 0.0
        if noise <= _NOISE_OVER_CHANCE * random_noise:
            continue
        if not error.is_float:
            metrics = list(_of_integers(error, tolerance))
        elif Noise(largest, noise).sqnr < thresholds.FLOAT_ROUNDING and largest:
            metrics = list(_of_floats(error, tolerance, largest))
        else:
            continue
        if metrics:
            margin, worst = min(metrics)
            figure = next((figure for own, figure in metrics if own < 0), worst)
            found.append(Verdict(name, margin, figure, tuple(figure for _, figure in metrics)))
    return sorted(found, key=lambda verdict: verdict.margin)


def _of_floats(error: OutputError, tolerance: Tolerance, largest: float) -> Iterator[tuple[float, str]]:
    divergence = error.divergence
    is_informative = divergence and Noise(divergence.from_uniform, divergence.kl).sqnr > tolerance.sqnr
    if not (tolerance.logits_by_kl and is_informative):
        # An output of zeros is measured against the model's largest output.
        sqnr = Noise(error.noise.signal or largest, error.noise.noise).sqnr
        yield sqnr - tolerance.sqnr, f"{sqnr:.1f} dB"
        # An output fails if a quarter of the samples do, or most of them if each has few values.
        total, per_sample = len(error.samples), sorted(each.sqnr for each in error.samples if each.signal)
        count = total // 2 + 1 if error.largest_sample < _FEW_VALUES else math.ceil(total / 4)
        if tolerance.per_sample and count <= len(per_sample) and (low := per_sample[count - 1]) < sqnr:
            yield low - tolerance.sqnr, f"{low:.1f} dB or less on the worst {count} of {total} samples"
    if divergence and divergence.kl and (max_kl := tolerance.most_kl(error.classes)):
        yield Noise(max_kl, divergence.kl).sqnr, f"a KL divergence of {divergence.kl:.2g}"


def _of_integers(error: OutputError, tolerance: Tolerance) -> Iterator[tuple[float, str]]:
    """Integers may pass as labels or as magnitudes. One flipped label is allowed, since ties happen."""
    if tolerance.flips is not None:
        flips = error.differing - (error.values > 1)
        # Labels flip in proportion to the noise's amplitude.
        as_labels = 20 * math.log10(tolerance.flips * error.foreground / flips) if flips > 0 else math.inf
        margin = max(as_labels, error.noise.sqnr - thresholds.CLOSE)
        yield margin, f"{1 - error.differing / error.foreground:.0%} agreement"
