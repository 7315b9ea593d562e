"""Stand-ins for tiny models with every layer left in float, to hold against the libraries."""

import functools
import io

import numpy as np
import torch
import transformers

import jitquant
from jitquant.runtime import archives

IN_FLOAT = {"config": [jitquant.Rule(None)]}


def in_float(family, target="auto"):
    """The model and its stand-in, which all tests share."""
    return _in_float(family, target)


@functools.cache
def _in_float(family, target):
    torch.manual_seed(0)
    model, *parts = family()
    processor = parts[0] if len(parts) == 1 else transformers.WhisperProcessor(*parts)
    return model.eval(), jitquant.quantize_pretrained(model, processor=processor, target=target, **IN_FLOAT)


def with_files(stand_in, change):
    """Its archive, with what ``change`` makes of the stored files."""
    return io.BytesIO(archives.archive_of(stand_in.script_module, change(stand_in._stored.files)))


def same(expected, actual):
    """Whether nested answers are equal, but for the rounding of floats."""
    if isinstance(expected, dict):
        return expected.keys() == actual.keys() and all(same(expected[key], actual[key]) for key in expected)
    if isinstance(expected, list | tuple):
        return len(expected) == len(actual) and all(map(same, expected, actual))
    if isinstance(expected, float | np.floating | np.ndarray | torch.Tensor):
        expected, actual = torch.as_tensor(expected), torch.as_tensor(actual)
        return expected.shape == actual.shape and torch.allclose(expected, actual, rtol=1e-3, atol=1e-4)
    return expected == actual
