"""Judges whether each output of one model is close to that of another."""

import math
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path

from ..passes import torchscript
from ..passes.errors import VerificationError
from ..passes.measure.noise import Noise
from .alignment import aligned
from .calls import Call
from .divergence import Divergence, are_logits

POOR_SQNR = 15.0
_POOR_AGREEMENT = 0.85
# In nats. It is 1.3 times the perplexity.
_POOR_KL = 0.25
# Integers that are this close as numbers are amounts, such as pixels, rather than labels.
CLOSE_INTEGERS = 25.0
# A few values may all be near zero by chance.
_FEW_VALUES = 16
_NOISE_OVER_CHANCE = 4.0
FLOAT_ROUNDING = 1e-10

# An output's value in the two models. The second is None if it is missing.
Pair = tuple[Tensor, Tensor | None]

PLEASE_REPORT = "This is a fault in jitquant or in torch's kernel; please report it."


class Finding(NamedTuple):
    """A poor output. Floats may differ that much without a fault, unless it ``is_beyond_rounding``."""

    text: str
    is_beyond_rounding: bool


class Outputs(dict[str, Tensor]):
    """A result whose tensors have their names already."""


def leaves(method: str, result: Any, detach: bool = True) -> dict[str, Tensor]:
    """The tensors and numbers in a result, as dense tensors under names such as ``forward[0]``.

    A text is a label for each of its words.
    """
    if isinstance(result, Outputs):
        return {name: x.detach() if detach else x for name, x in result.items()}
    found = {}
    for path, leaf in tree_flatten_with_path(result)[0]:
        if isinstance(leaf, Tensor | int | float):
            tensor = torch.as_tensor(leaf).detach() if detach else torch.as_tensor(leaf)
            tensor = tensor.to_padded_tensor(0.0) if tensor.is_nested else tensor.to_dense()
            tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
            found[method + keystr(path)] = tensor.dequantize() if tensor.is_quantized else tensor
        elif isinstance(leaf, str):
            words = [zlib.crc32(word.encode(errors="replace")) for word in leaf.split()]
            found[method + keystr(path)] = torch.tensor(words, dtype=torch.long)
        elif type(leaf) in torchscript.script_classes and not isinstance(leaf, Enum):
            for field, part in vars(leaf).items():
                found |= leaves(f"{method}{keystr(path)}.{field}", part, detach)
    return found


def changed_dtype(
    samples: Sequence[Call], expected: list[Any], actual: list[Any]
) -> tuple[torch.dtype, torch.dtype] | None:
    """The two dtypes of the first output whose dtype differs."""
    pairs = (pair for pairs in by_output(samples, expected, actual).values() for pair in pairs)
    return next(((a.dtype, b.dtype) for a, b in pairs if b is not None and a.dtype != b.dtype), None)


def output_errors(samples: Sequence[Call], expected: list[Any], actual: list[Any]) -> dict[str, Noise]:
    """The error over all samples of each output that holds floats other than zero."""
    outputs = by_output(samples, expected, actual)
    errors = {name: _error(pairs) for name, pairs in outputs.items() if holds_floats(pairs)}
    return {name: error for name, error in errors.items() if error.signal}


def findings(
    samples: Sequence[Call],
    expected: list[Any],
    actual: list[Any],
    redrawn: list[Any] | None = None,
    logit_widths: Collection[int] = (),
    has_narrow_weights: bool = False,
) -> list[Finding]:
    """The poor outputs. ``redrawn`` is what the first model gives for other random numbers.

    Narrow weights leave any logits a low SQNR, so with those only their distribution counts.
    """
    outputs = by_output(samples, expected, actual)
    chances = by_output(samples, expected, redrawn) if redrawn else {}
    errors = {name: sample_errors(pairs) for name, pairs in outputs.items()}
    totals = {name: sum(each, Noise()) for name, each in errors.items()}
    loudest = max((totals[name].signal for name in outputs if holds_floats(outputs[name])), default=0)
    poor = []
    for name, pairs in outputs.items():
        is_float, noise = holds_floats(pairs), totals[name].noise
        complaint = _of_floats(pairs, errors[name]) if is_float else _of_integers(pairs)
        if divergence := divergence_of(pairs, logit_widths):
            if has_narrow_weights and divergence.kl < divergence.from_uniform * 10 ** (-POOR_SQNR / 10):
                complaint = None
            if divergence.kl > _POOR_KL:
                complaint = complaint or f"has a KL divergence of {divergence.kl:.2g}"
        if complaint and not is_chance(noise, chances.get(name, [])):
            poor.append(Finding(f"{name} {complaint}", is_float and noise > FLOAT_ROUNDING * loudest))
    return poor


def by_output(samples: Sequence[Call], expected: list[Any], actual: list[Any]) -> dict[str, list[Pair]]:
    outputs: dict[str, list[Pair]] = defaultdict(list)
    results = zip(samples, expected, actual, strict=True)
    for own, others in aligned(
        [(leaves(c.method, wanted), leaves(c.method, given)) for c, wanted, given in results]
    ):
        for name, tensor in own.items():
            outputs[name].append((tensor, others.get(name)))
    return outputs


def holds_floats(pairs: list[Pair]) -> bool:
    return pairs[0][0].is_floating_point()


def sample_errors(pairs: Iterable[Pair]) -> list[Noise]:
    return [Noise.between(want, got) for want, got in pairs]


def _error(pairs: Iterable[Pair]) -> Noise:
    return sum(sample_errors(pairs), Noise())


def divergence_of(pairs: list[Pair], logit_widths: Collection[int]) -> Divergence | None:
    """The divergence of an output that holds logits."""
    alike = [(want, got) for want, got in pairs if got is not None and are_logits(want, logit_widths)]
    return Divergence.between(alike) if len(alike) == len(pairs) else None


def telling_count(pairs: list[Pair]) -> int:
    """How many samples must be poor alone for their output to be: a quarter, or most if they are small."""
    is_small = max(want.numel() for want, _ in pairs) < _FEW_VALUES
    return len(pairs) // 2 + 1 if is_small else math.ceil(len(pairs) / 4)


def _of_floats(pairs: list[Pair], errors: list[Noise]) -> str | None:
    """What is poor about a float output, if anything. Samples count alone too: a loud one hides others."""
    if (sqnr := sum(errors, Noise()).sqnr) < POOR_SQNR:
        return f"has {sqnr:.1f} dB"
    poor = [error.sqnr for error in errors if error.signal and error.sqnr < POOR_SQNR]
    if len(poor) >= telling_count(pairs):
        return f"has at most {max(poor):.1f} dB on {len(poor)} of {len(pairs)} samples"
    return None


def disagreement(pairs: list[Pair]) -> tuple[int, int]:
    """How many integers differ, of how many. Shared zeros are background, and do not count."""
    counted = differing = 0
    for want, got in pairs:
        counted += want.numel() if got is None else int(((want != 0) | (got != 0)).sum())
        differing += want.numel() if got is None else int((want != got).sum())
    return differing, counted


def _of_integers(pairs: list[Pair]) -> str | None:
    """What is poor about an integer output, if anything."""
    differing, counted = disagreement(pairs)
    values = sum(want.numel() for want, _ in pairs)
    if not differing or differing < min(2, values) or _error(pairs).sqnr >= CLOSE_INTEGERS:
        return None
    agreement = 1 - differing / counted
    return f"agrees on {agreement:.0%}" if agreement < _POOR_AGREEMENT else None


def is_chance(noise: float, draws: list[Pair]) -> bool:
    """Whether other random numbers could have made an output differ by this much."""
    chance = _error(draws).noise
    return chance > 0 and noise <= _NOISE_OVER_CHANCE * chance


def output_error(expected: Any, actual: Any) -> Noise:
    """The noise over all float tensors of a result. One whose shape changed counts as lost."""
    return _error(_pairs(expected, actual))


def _pairs(expected: Any, actual: Any) -> Iterator[Pair]:
    if isinstance(expected, torch.Tensor):
        if isinstance(actual, torch.Tensor) and actual.dtype != expected.dtype:
            raise VerificationError(
                f"An output changed from {expected.dtype} to {actual.dtype}. {PLEASE_REPORT}"
            )
        if expected.is_floating_point() and not expected.is_nested:
            is_alike = isinstance(actual, torch.Tensor) and actual.shape == expected.shape
            yield expected.detach(), actual.detach() if is_alike else None
    elif isinstance(expected, dict | list | tuple):
        wanted, given = (x if isinstance(x, dict) else dict(enumerate(x or ())) for x in (expected, actual))
        for key, item in wanted.items():
            yield from _pairs(item, given.get(key))
