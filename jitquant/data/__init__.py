"""Reads samples from files and folders, as they are needed and without running pickled code.

``arrays`` and ``images`` read the formats, ``arguments`` matches what they hold to a method's
parameters, ``readings`` finds the batch axis, and ``samples`` puts these together. ``folders`` finds
the files. ``audio`` and ``texts`` (with ``tables``, ``records``, ``chats`` and ``columns``) read what a
model's own processor turns into tensors, and ``objects`` takes the same from Python objects.
"""

from .images import ImageFormat
from .readings import LAYOUTS
from .samples import read_samples

__all__ = ["LAYOUTS", "ImageFormat", "read_samples"]
