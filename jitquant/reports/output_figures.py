"""Each output's figures, as reports and exports give them."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.jit import ScriptModule

from ..driver import phases
from ..metrics.detections import with_detections_matched
from ..metrics.output_error import OutputError
from ..metrics.outputs import (
    EMBEDDINGS,
    LOGITS,
    are_logits,
    are_probabilities,
    has_rows,
    kind_by_name,
    leaves,
)
from ..passes.errors import JitquantError, ModelError
from ..passes.measure.logits import logit_widths
from ..passes.program import manifest
from .text import bounded, decibels, percent

# Narrower rows are more often magnitudes, such as the corners of a box.
_MIN_EMBEDDING_WIDTH = 32
# Wider rows from a linear layer are those of a vocabulary.
_MAX_PROJECTION_WIDTH = 4096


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
    """Given the float model, it also finds its logits and embeddings, which have figures of their own."""

    def __init__(self, float_model: ScriptModule | None = None) -> None:
        self._model = float_model
        self._totals: dict[str, _Accumulator] = {}

    def add(self, method: str, expected: Any, actual: Any) -> None:
        wanted, given = with_detections_matched(leaves(method, expected), leaves(method, actual))
        if wanted and given and not wanted.keys() & given.keys():
            raise ModelError(
                f"The models return different things: {next(iter(wanted))} and {next(iter(given))}. "
                "Compare a result with the model that it was made from."
            )
        for name, tensor in wanted.items():
            if name not in self._totals:
                self._totals[name] = _Accumulator(name, tensor.is_floating_point())
            total = self._totals[name]
            if total.kind is None and tensor.dim() and tensor.numel():
                total.kind = self._kind(name, tensor)
            total.add(tensor, given.get(name))

    def _kind(self, name: str, values: Tensor) -> str:
        if self._model is None or not values.is_floating_point():
            return ""
        if kind_by_name(name) == EMBEDDINGS:
            return EMBEDDINGS if _rows_of(values).shape[-1] > 1 else ""
        if are_logits(name, values, self._logit_widths or ()):
            return LOGITS
        is_wide = has_rows(values) and values.dim() > 1 and values.shape[-1] >= _MIN_EMBEDDING_WIDTH
        is_known = self._logit_widths is not None and not kind_by_name(name)
        return EMBEDDINGS if is_wide and is_known and not are_probabilities(values) else ""

    @functools.cached_property
    def _logit_widths(self) -> frozenset[int] | None:
        """None if the model's layers cannot be seen, which must not keep it from being compared."""
        if self._model is None or manifest.kind_of(self._model) is manifest.ModelKind.QUANTIZED:
            return None
        try:
            return logit_widths(phases.simplify(self._model))
        except JitquantError:
            return None

    def outputs(self) -> tuple[Output, ...]:
        return tuple(total.output() for total in self._totals.values())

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


class _Accumulator:
    """An output's error, with the top-1 agreement and the cosine similarity of its rows."""

    def __init__(self, name: str, is_float: bool) -> None:
        self.name, self.error = name, OutputError(is_float)
        self.kind: str | None = None
        self.reshaped = self.choices = self.same_choices = self.cosine_count = 0
        self.cosine_sum, self.worst_cosine = 0.0, 1.0

    def add(self, expected: Tensor, actual: Tensor | None) -> None:
        actual = actual if actual is not None and actual.shape == expected.shape else None
        self.reshaped += actual is None
        if expected.numel():
            self.error.add(expected, actual, is_logits=self.kind == LOGITS)
        if has_rows(expected) and (expected.dim() > 1 or self.kind == LOGITS):
            self.choices += expected.numel() // expected.shape[-1]
            if actual is not None:
                self.same_choices += int((expected.argmax(-1) == actual.argmax(-1)).sum())
        if expected.numel() and (self.kind == EMBEDDINGS or self._may_be_projection(expected)):
            self._add_cosines(expected, actual)

    def _may_be_projection(self, values: Tensor) -> bool:
        """Whether logits may be embeddings after all. Only a name tells a classifier from a projection."""
        is_unnamed = self.kind == LOGITS and not kind_by_name(self.name)
        return is_unnamed and _MIN_EMBEDDING_WIDTH <= values.shape[-1] <= _MAX_PROJECTION_WIDTH

    def _add_cosines(self, expected: Tensor, actual: Tensor | None) -> None:
        wanted = _rows_of(expected).double()
        given = 0 * wanted if actual is None else _rows_of(actual).double()
        lengths = wanted.norm(dim=1)
        cosines = (wanted * given).sum(1) / (lengths * given.norm(dim=1))
        # A row of zeros, as padding may be, has no direction to keep. A row that became zero scores 0.
        cosines = cosines[lengths.isfinite() & (lengths > 0)].nan_to_num(0.0, 0.0, 0.0).clamp(-1, 1)
        if len(cosines):
            self.cosine_count += len(cosines)
            self.cosine_sum += float(cosines.sum())
            self.worst_cosine = min(self.worst_cosine, float(cosines.min()))

    def output(self) -> Output:
        error = self.error
        if not error.is_float:
            agreement = 1 - error.differing / error.values if error.values else None
            return Output(self.name, None, None, agreement, self.reshaped)
        agreement = self.same_choices / self.choices if self.choices else None
        figures = bounded(error.noise.sqnr), error.noise.largest, agreement
        output = Output(self.name, *figures, self.reshaped, self.kind or "")
        if self.cosine_count:
            cosine = self.cosine_sum / self.cosine_count
            output = replace(output, cosine=cosine, worst_cosine=self.worst_cosine)
        if self.kind == LOGITS and error.divergence:
            output = replace(output, kl=error.divergence.kl, top_agreement=agreement)
        return output


def _rows_of(embeddings: Tensor) -> Tensor:
    """A matrix with a row for each vector. A feature map counts as one vector."""
    return embeddings.flatten(1) if embeddings.dim() > 3 else embeddings.reshape(-1, embeddings.shape[-1])
