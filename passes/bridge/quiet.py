"""Keeps torch's notices about its own deprecations away from users, who cannot act on them."""

import contextlib
import functools
import warnings
from collections.abc import Iterator

import torch

_NOTICES = (
    r"(?s).*(torch\.jit|TorchScript|[Ll]ite [Ii]nterpreter).*(deprecated|not supported in Python)",
    r"(?s).*(quantize_per_tensor|quantized tensor|qint8|torch\.ao\.quantization).*deprecated",
    r"(?s).*reduce_range will be deprecated",
    r"(?s).*qnnpack incorrectly ignores reduce_range",
    r"(?s).*TypedStorage is deprecated",
    r"(?s).*nested tensors is in prototype",
)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        for notice in _NOTICES:
            warnings.filterwarnings("ignore", notice)
        yield


@functools.cache
def acknowledge_quantized_dtypes() -> None:
    """Torch warns of them once per process, and from some calls straight to stderr, past any filter."""
    with quiet():
        torch.quantize_per_tensor(torch.zeros(1), 1.0, 0, torch.quint8)
