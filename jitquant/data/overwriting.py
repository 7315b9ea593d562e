"""Refuses an output that would take the place of an input."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..passes.errors import ConfigError
from ..runtime import models
from ..runtime.calls import Inputs
from ..runtime.files import check_writable, is_same_file
from .samples import FileSamples, is_among_samples


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    """Fail before the work, rather than after it or over one of the user's own files."""
    taken = [path for path in inputs if path]
    for output in filter(None, outputs):
        check_writable(output)
        for other in taken:
            if is_same_file(output, other):
                clash = "is named twice" if output == other else f"is the same file as {other}"
                raise ConfigError(f"{output} {clash}, and would be overwritten. Choose another output.")
            if other.is_dir() and is_among_samples(output, other):
                consequence = "would be overwritten" if output.exists() else "would be read as one next time"
                raise ConfigError(
                    f"{output} is among the samples in {other}, and {consequence}. Choose another output."
                )
        taken.append(output)


def files_behind(model: models.Model, inputs: Inputs) -> list[Path]:
    """The files and folders that a model and its samples were read from, where that is known."""
    groups = inputs.values() if isinstance(inputs, Mapping) else [inputs]
    paths = [samples.path for samples in groups if isinstance(samples, FileSamples)]
    return [Path(model), *paths] if isinstance(model, str | os.PathLike) else paths
