"""Reads samples from files and folders, as they are needed and without running pickled code.

``arrays`` and ``images`` read the formats, ``arguments`` matches what they hold to a method's
parameters, ``layouts`` finds the batch axis, and ``samples`` puts these together.
"""

from .images import ImageFormat
from .readings import LAYOUTS
from .samples import read_samples

__all__ = ["LAYOUTS", "ImageFormat", "read_samples"]
