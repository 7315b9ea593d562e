"""Measures each of a model's outputs against another model's."""

from dataclasses import dataclass
from typing import Any

import torch

from ..passes.errors import ModelError
from ..passes.measure.noise import Noise
from ..runtime.closeness import leaves
from ..runtime.detections import with_detections_matched
from .meanings import EMBEDDINGS, LOGITS, Meanings, may_be_projection
from .row_meters import CosineMeter, LogitMeter
from .text import bounded, decibels, percent


@dataclass(frozen=True)
class Output:
    """``agreement`` is the share of equal values in an output that is not float. In a float matrix or
    sequence of vectors it is the share of rows whose greatest value is in the same place.

    ``reshaped`` counts the samples on which the shape changed, which are scored as wholly wrong.

    ``kind`` is "embeddings", "logits" or empty. Embeddings have the mean and the worst cosine similarity of
    their rows. Logits have the mean KL divergence of their rows from the float model's, in nats, and the
    share of rows with the same top choice.
    """

    name: str
    sqnr: float | None
    largest_error: float | None
    agreement: float | None
    reshaped: int
    kind: str = ""
    cosine: float | None = None
    worst_cosine: float | None = None
    kl: float | None = None
    top_agreement: float | None = None


class OutputMeter:
    """With ``meanings``, logits and embeddings get their own figures too."""

    def __init__(self, meanings: Meanings | None = None) -> None:
        self._meanings = meanings
        self._tallies: dict[str, _Tally] = {}

    def add(self, method: str, expected: Any, actual: Any) -> None:
        wanted, given = with_detections_matched(leaves(method, expected), leaves(method, actual))
        if wanted and given and not wanted.keys() & given.keys():
            raise ModelError(
                f"The models return different things: {next(iter(wanted))} and {next(iter(given))}. "
                "Compare a result with the model that it was made from."
            )
        for name, tensor in wanted.items():
            self._tallies.setdefault(name, _Tally(name, self._meanings)).add(tensor, given.get(name))

    def outputs(self) -> tuple[Output, ...]:
        return tuple(tally.output() for tally in self._tallies.values())

    def describe(self) -> str:
        return ", ".join(
            f"{o.name} {f'agrees on {percent(o.agreement)}' if o.sqnr is None else f'at {decibels(o.sqnr)}'}"
            for o in self.outputs()
        )

    @property
    def sqnr(self) -> float | None:
        """The SQNR of the worst float output."""
        return min((o.sqnr for o in self.outputs() if o.sqnr is not None), default=None)

    @property
    def exact_share(self) -> float:
        """The least agreement among outputs that are not float."""
        shares = [o.agreement for o in self.outputs() if o.sqnr is None and o.agreement is not None]
        return min(shares, default=1.0)


class _Tally:
    def __init__(self, name: str, meanings: Meanings | None) -> None:
        self.name, self.meanings = name, meanings
        self.kind: str | None = None
        self.cosines, self.logits = CosineMeter(), LogitMeter()
        self.is_float = False
        self.noise = Noise()
        self.agreed = self.votes = self.reshaped = 0

    def add(self, expected: torch.Tensor, actual: torch.Tensor | None) -> None:
        if actual is not None and actual.shape != expected.shape:
            actual = None
        self.reshaped += actual is None
        if not expected.is_floating_point():
            self._vote(expected, actual)
            return
        self.is_float = True
        if expected.dim() in (2, 3) and expected.shape[-1] > 1:
            self._vote(expected.argmax(-1), None if actual is None else actual.argmax(-1))
        self.noise += Noise.between(expected, actual)
        if self.meanings and expected.dim() and expected.numel():
            if self.kind is None:
                self.kind = self.meanings.kind(self.name, expected)
            self._add_rows(expected, actual)

    def _add_rows(self, expected: torch.Tensor, actual: torch.Tensor | None) -> None:
        if self.kind == LOGITS:
            self.logits.add(expected, actual)
        if self.kind == EMBEDDINGS or (self.kind == LOGITS and may_be_projection(self.name, expected)):
            self.cosines.add(expected, actual)

    def _vote(self, expected: torch.Tensor, actual: torch.Tensor | None) -> None:
        self.votes += expected.numel()
        self.agreed += 0 if actual is None else int((expected == actual).sum())

    def output(self) -> Output:
        agreement = self.agreed / self.votes if self.votes else None
        if not self.is_float:
            return Output(self.name, None, None, agreement, self.reshaped)
        return Output(
            self.name, bounded(self.noise.sqnr), self.noise.largest, agreement, self.reshaped,
            self.kind or "", self.cosines.mean, self.cosines.worst, self.logits.kl, self.logits.top_agreement,
        )  # fmt: skip
