"""Tells whether a float output holds logits or embeddings, as each has figures of its own."""

import re
from functools import cached_property

import torch
from torch.jit import ScriptModule

from ..driver import stages
from ..passes.errors import JitquantError
from ..passes.measure.logits import logit_widths
from ..passes.program import manifest
from ..runtime.divergence import are_logits

LOGITS, EMBEDDINGS = "logits", "embeddings"

_TELLING_WORDS = {
    LOGITS: re.compile("logit|log_?prob", re.IGNORECASE),
    EMBEDDINGS: re.compile("embed|hidden_state|pooler_output|pooled", re.IGNORECASE),
}
# Narrower rows are more often amounts, such as the corners of a box.
_NARROWEST_EMBEDDING = 32
# Wider rows from a linear layer are those of a vocabulary.
_WIDEST_PROJECTION = 4096


class Meanings:
    """The kinds of one float model's outputs."""

    def __init__(self, model: ScriptModule) -> None:
        self._model = model

    def kind(self, name: str, values: torch.Tensor) -> str:
        """``LOGITS``, ``EMBEDDINGS`` or nothing, by the output's name or else by what computes it."""
        named = _kind_by_name(name)
        if named == EMBEDDINGS:
            return named if rows_of(values).shape[-1] > 1 else ""
        # With more axes it is an image or a cache, whose last axis is not one of classes or features.
        if not 1 <= values.dim() <= 3 or values.shape[-1] < 2:
            return ""
        if named:
            return named
        if values.dim() == 1 or _are_chances(values) or self._logit_widths is None:
            return ""
        if are_logits(values, self._logit_widths):
            return LOGITS
        return EMBEDDINGS if values.shape[-1] >= _NARROWEST_EMBEDDING else ""

    @cached_property
    def _logit_widths(self) -> frozenset[int] | None:
        """None if the model's layers cannot be seen, which must not keep it from being compared."""
        if manifest.stage_of(self._model) is manifest.Stage.QUANTIZED:
            return None
        try:
            return logit_widths(stages.simplify(self._model))
        except JitquantError:
            return None


def may_be_projection(name: str, logits: torch.Tensor) -> bool:
    """Whether these may be embeddings after all. Only a name tells a classifier from a projection."""
    return not _kind_by_name(name) and _NARROWEST_EMBEDDING <= logits.shape[-1] <= _WIDEST_PROJECTION


def _kind_by_name(name: str) -> str:
    """The kind that the innermost telling key of a name stands for, or else its method's name."""
    for part in reversed(name.split("[")):
        for kind, words in _TELLING_WORDS.items():
            if words.search(part):
                return kind
    return ""


def rows_of(embeddings: torch.Tensor) -> torch.Tensor:
    """A matrix with a row for each vector. A feature map counts as one vector."""
    if embeddings.dim() > 3:
        return embeddings.flatten(1)
    return embeddings.reshape(-1, embeddings.shape[-1])


def _are_chances(values: torch.Tensor) -> bool:
    """Whether all values are probabilities, as after a softmax or a sigmoid. Their top choice counts."""
    return bool(((values >= 0) & (values <= 1)).all())
