"""A random program whose batches run sample by sample, as far as the analysis says that they may."""

from dataclasses import replace

import batches
from programs.trial import Trial

_STYLES = ("every layer", "static", "no samples")


class GroupedTrial(Trial):
    @classmethod
    def of(cls, seed):
        target = batches.TARGETS[seed % len(batches.TARGETS)]
        return replace(super().of(seed), target=target, style=_STYLES[seed % len(_STYLES)], engine=None)

    def quantized(self, model):
        with batches.groups_of(1, share=0.01):
            return super().quantized(model)
