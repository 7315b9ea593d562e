"""Exports small models in both of torch.export's forms."""

import pytest
import torch
from support import reload
from torch.export import Dim
from torch.utils._pytree import tree_leaves

from jitquant.runtime import models

FREE = Dim.AUTO
FORMS = ("default", "decomposed")
both_forms = pytest.mark.parametrize("form", FORMS)


def exported(model, *args, form="default", free=None, **kwargs):
    program = torch.export.export(model.eval(), args, kwargs, dynamic_shapes=free)
    return program.run_decompositions() if form == "decomposed" else program


def read(model, *args, **options):
    """The model in TorchScript by way of torch.export, as it would be loaded from an archive."""
    return reload(models.compiled(exported(model, *args, **options)))


def written(program, path, **options):
    with path.open("wb") as file:
        torch.export.save(program, file, **options)
    return path


def assert_same(expected, actual):
    torch.testing.assert_close(
        tree_leaves(actual), tree_leaves(expected), rtol=1e-4, atol=1e-5, equal_nan=True
    )
