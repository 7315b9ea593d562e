"""Warnings that point at the user's line, however deep in the package they arise."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Iterator
from types import FrameType

import torch

from .errors import JitquantWarning

_NOTICES = (
    r"(?s).*(torch\.jit|TorchScript|[Ll]ite [Ii]nterpreter).*(deprecated|not supported in Python)",
    r"(?s).*(quantize_per_tensor|quantized tensor|qint8|torch\.ao\.quantization).*deprecated",
    r"(?s).*reduce_range will be deprecated",
    r"(?s).*qnnpack incorrectly ignores reduce_range",
    r"(?s).*TypedStorage is deprecated",
    r"(?s).*nested tensors is in prototype",
)


def notify(message: str) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "jitquant":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, JitquantWarning, stacklevel=level)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        for notice in _NOTICES:
            warnings.filterwarnings("ignore", notice)
        yield


@functools.cache
def acknowledge_quantized_dtypes() -> None:
    """Trigger torch's one warning of these dtypes quietly, as some calls print it past any filter."""
    with quiet():
        torch.quantize_per_tensor(torch.zeros(1), 1.0, 0, torch.quint8)
