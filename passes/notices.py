"""Warnings that point at the user's line, however deep in the package they arise."""

import sys
import warnings
from types import FrameType

from .errors import JitquantWarning


def notify(message: str) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "jitquant":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, JitquantWarning, stacklevel=level)
