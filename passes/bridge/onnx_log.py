"""Torch's ONNX exporter prints the whole graph to stdout when it fails, even with its log turned off."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_C: Any = torch._C


@contextlib.contextmanager
def without_onnx_log() -> Iterator[None]:
    log, _C._jit_onnx_log = _C._jit_onnx_log, lambda *parts: None
    try:
        yield
    finally:
        _C._jit_onnx_log = log
