"""Generators around the float cores of tiny models, to hold against transformers."""

import copy
import dataclasses
import functools
import tempfile
from pathlib import Path

import tiny_pretrained as tiny
from support import reload

from jitquant import hf
from jitquant.hf import decoders, generation


@functools.cache
def traced(family):
    with tempfile.TemporaryDirectory() as folder:
        tiny.save(family, Path(folder))
        pretrained = hf.load(folder)
    return pretrained, decoders.trace_decoder(pretrained)


def pretrained_with(family, **settings):
    pretrained, _ = traced(family)
    model = copy.deepcopy(pretrained.model)
    vars(model.generation_config).update(settings)
    return dataclasses.replace(pretrained, model=model)


def generator_with(family, **settings):
    """A model with these settings in its generation config, and its generator after saving and loading."""
    pretrained = pretrained_with(family, **settings)
    return pretrained.model, reload(generation.generator_for(pretrained, traced(family)[1]))
