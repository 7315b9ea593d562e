"""Refuses an output that would take the place of an input."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..passes.errors import ConfigError
from ..runtime import models
from ..runtime.calls import Inputs
from ..runtime.files import check_writable, is_same_file
from .samples import is_among_samples, source_of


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
                harm = "would be overwritten" if output.exists() else "would be read as one next time"
                raise ConfigError(
                    f"{output} is among the samples in {other}, and {harm}. Choose another output."
                )
        taken.append(output)


def files_behind(model: models.Model, inputs: Inputs) -> list[Path | None]:
    """The files and folders that a model and its samples come from, as far as they tell."""
    groups = inputs.values() if isinstance(inputs, Mapping) else [inputs]
    return [Path(model) if isinstance(model, str | os.PathLike) else None, *map(source_of, groups)]
