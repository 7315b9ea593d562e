"""Lets a ``.pt2`` file run in its own runtime on the calls that are made for a ScriptModule."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.jit import ScriptModule
from torch.utils._pytree import tree_unflatten, treespec_loads

from ..passes.errors import ModelError
from . import models, pt2_files
from .archive_formats import is_pt2


class Served(nn.Module):
    """Takes the arguments ``names`` by position, and passes each as it was passed for the export."""

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        super().__init__()
        # A tuple hides an exported module from ``eval``, which it refuses.
        self.held = (runner := models.load(path),)
        spec = getattr(runner, "_in_spec", None) or treespec_loads(runner.loader.get_call_spec()[0])
        args, kwargs = tree_unflatten([None] * spec.num_leaves, spec)
        self.count = len(args)
        self.places = {
            name: names.index(name) if name in names else index
            for index, name in enumerate(kwargs, len(args))
        }

    def forward(self, *args: Any) -> Any:
        kwargs = {name: args[index] for name, index in self.places.items()}
        # A profile counts the ops that a method calls.
        is_profiled = torch.autograd._profiler_enabled()
        with torch.autograd.profiler.record_function("forward") if is_profiled else contextlib.nullcontext():
            return self.held[0](*args[: self.count], **kwargs)


def first_with_graph(paths: Sequence[Path]) -> tuple[Path, ScriptModule]:
    """The first file that is no AOTInductor package, in TorchScript. Samples are bound to its arguments."""
    for path in paths:
        if not (is_pt2(path) and pt2_files.is_package(path)):
            return path, models.compiled(path)
    raise ModelError(
        f"{paths[0]} is an AOTInductor package, which does not say what inputs it takes. Give the model "
        "that it was compiled from as well."
    )
