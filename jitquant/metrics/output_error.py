"""Measures each of a model's outputs against another model's: SQNR, KL divergence and agreement."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..passes.errors import PLEASE_REPORT, VerificationError
from ..passes.measure.noise import CHUNK, Noise
from .alignment import aligned
from .outputs import are_logits, leaves


@dataclass(frozen=True)
class Divergence:
    """The KL divergence of softmaxes, as a mean over rows, in nats.

    SQNR misleads on logits. It counts an offset that softmax drops as signal, and the many unlikely classes
    as much as the few that matter. ``from_uniform`` is the divergence of a uniform prediction.
    """

    kl: float = 0.0
    from_uniform: float = 0.0
    rows: int = 0

    @classmethod
    def between(cls, expected: Tensor, actual: Tensor | None) -> "Divergence":
        classes = expected.shape[-1]
        if actual is None:
            return cls(math.inf, 0.0, expected.numel() // classes)
        total = cls()
        chunks = (x.reshape(-1, classes).split(max(1, CHUNK // classes)) for x in (expected, actual))
        for wanted, given in zip(*chunks, strict=True):
            wanted, given = wanted.float().log_softmax(-1), given.float().log_softmax(-1)
            probs = wanted.exp()
            # A masked class has probability 0, and a fully masked row has NaN.
            is_possible = probs > 0
            kl = torch.where(is_possible, probs * (wanted - given), 0).sum(-1).nan_to_num(math.inf, math.inf)
            from_uniform = torch.where(is_possible, probs * (wanted + math.log(classes)), 0).sum(-1)
            total += cls(max(float(kl.mean()), 0), max(float(from_uniform.mean()), 0), len(wanted))
        return total

    def __add__(self, other: "Divergence") -> "Divergence":
        if not (self.rows and other.rows):
            return self if self.rows else other
        own, rows = self.rows / (self.rows + other.rows), self.rows + other.rows
        pairs = (self.kl, other.kl), (self.from_uniform, other.from_uniform)
        kl, from_uniform = (own * ours + (1 - own) * theirs for ours, theirs in pairs)
        return Divergence(kl, from_uniform, rows)


@dataclass
class OutputError:
    """One output's error, added up over samples.

    Attributes:
        samples: The noise of each sample alone.
        divergence: None unless the output held logits of ``classes`` classes in every sample.
        differing: How many integers differ. ``foreground`` counts those that are not 0 in both models.
    """

    is_float: bool
    noise: Noise = field(default_factory=Noise)
    samples: list[Noise] = field(default_factory=list)
    divergence: Divergence | None = field(default_factory=Divergence)
    changed_dtype: tuple[torch.dtype, torch.dtype] | None = None
    classes: int = 0
    values: int = 0
    largest_sample: int = 0
    differing: int = 0
    foreground: int = 0

    def add(self, expected: Tensor, actual: Tensor | None, is_logits: bool = False) -> None:
        """An output that is missing, or has another shape, is given as None. It counts as wholly wrong."""
        self.samples.append(Noise.between(expected, actual))
        self.noise += self.samples[-1]
        self.values += expected.numel()
        self.largest_sample = max(self.largest_sample, expected.numel())
        if actual is not None and actual.dtype != expected.dtype:
            self.changed_dtype = expected.dtype, actual.dtype
        if is_logits and self.divergence is not None:
            self.divergence += Divergence.between(expected, actual)
            self.classes = expected.shape[-1]
        else:
            self.divergence = None
        if not self.is_float:
            self.differing += expected.numel() if actual is None else int((expected != actual).sum())
            background = 0 if actual is None else int(((expected == 0) & (actual == 0)).sum())
            self.foreground += expected.numel() - background


Errors = dict[str, OutputError]


def errors_between(
    methods: Sequence[str],
    expected: Sequence[Any],
    actual: Sequence[Any],
    logit_widths: Collection[int] | None = None,
) -> Errors:
    """The error of each output in two models' results for calls of these methods.

    Without ``logit_widths``, no output is treated as logits."""
    errors: Errors = {}
    results = zip(methods, expected, actual, strict=True)
    for wanted, given in aligned([(leaves(method, a), leaves(method, b)) for method, a, b in results]):
        for name, tensor in wanted.items():
            is_logits = logit_widths is not None and name in given and are_logits(name, tensor, logit_widths)
            error = errors.setdefault(name, OutputError(tensor.is_floating_point()))
            error.add(tensor, given.get(name), is_logits)
    return errors


def total_noise(expected: Any, actual: Any) -> Noise:
    """The noise over all float tensors of a result. One whose shape changed counts as lost."""
    if isinstance(expected, dict | list | tuple):
        wanted, given = (x if isinstance(x, dict) else dict(enumerate(x or ())) for x in (expected, actual))
        return sum((total_noise(item, given.get(key)) for key, item in wanted.items()), Noise())
    if not isinstance(expected, Tensor):
        return Noise()
    if isinstance(actual, Tensor) and actual.dtype != expected.dtype:
        raise VerificationError(f"An output changed from {expected.dtype} to {actual.dtype}. {PLEASE_REPORT}")
    if not expected.is_floating_point() or expected.is_nested:
        return Noise()
    is_comparable = isinstance(actual, Tensor) and actual.shape == expected.shape
    return Noise.between(expected, actual if is_comparable else None)
