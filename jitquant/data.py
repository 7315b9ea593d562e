"""Reads calibration samples from a file."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .passes.errors import CalibrationError


def read_samples(path: Path) -> Iterable[Any]:
    """A ``.npy`` of stacked samples, or a ``.pt`` of those or of a list of samples."""
    if not path.is_file():
        raise CalibrationError(f"There is no calibration file at {path}. Check the path.")
    try:
        if path.suffix.lower() == ".npy":
            rows = np.load(path, mmap_mode="r")
            return [torch.from_numpy(np.array(rows[i : i + 1])) for i in range(len(rows))]
        samples: Iterable[Any] = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise CalibrationError(
            f"{path} cannot be read as calibration data. Save an array with numpy.save, or a tensor or "
            "a list of samples with torch.save."
        ) from error
    return samples
