"""Serves the steps of one of transformers' decoding loops, whose caller never sees the cache.

Such a step needs no checks, beams are reordered in place, and a sequence that has ended is not computed.
"""

from typing import Any

import torch
from torch import Tensor

from ..stepper import Promise, Stepper


class Decoding:
    """``running`` lists the rows of the loop's batch that the core's cache still holds."""

    def __init__(self, stepper: Stepper, promise: Promise) -> None:
        self.stepper, self.promise = stepper, promise
        self.outputs: Any = None

    @property
    def has_started(self) -> bool:
        return self.outputs is not None

    def start(self, grown: list[Tensor], fixed: list[Tensor], outputs: Any) -> None:
        """Go on from the prompt's cache. Its ``outputs`` are reused, as they are slow to make."""
        self.grown, self.fixed, self.outputs = grown, fixed, outputs
        self.batch, self.steps = len(grown[0]), 0
        self.running = torch.arange(self.batch)

    def step(self, tokens: Tensor) -> Any:
        is_whole = self.running.size(0) == self.batch
        tokens = tokens if is_whole else tokens[self.running]
        cache = self.grown + self.fixed
        logits, self.grown = self.stepper.forward(tokens, torch.ones_like(tokens), cache, -1, self.promise)
        self.steps += 1
        if not is_whole:
            logits = logits.new_zeros(self.batch, *logits.shape[1:]).index_copy_(0, self.running, logits)
        self.outputs["logits"] = logits
        return self.outputs

    def reorder(self, rows: Tensor) -> None:
        """Each beam goes on from the one at its place in ``rows``."""
        if self.running.size(0) < self.batch:
            rows = torch.searchsorted(self.running, rows[self.running])
        self.grown = self.stepper.reorder(self.grown, rows, self.steps)

    def drop(self, has_ended: Tensor) -> None:
        """Stop computing these rows, unless none would be left."""
        kept = self.stepper.needed(~has_ended[self.running])
        if 0 < len(kept) < len(self.running):
            self.running = self.running[kept]
            self.grown = self.stepper.select(self.grown, kept)
            self.fixed = [x.index_select(0, kept) for x in self.fixed]
