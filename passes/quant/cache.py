"""Keeps quantized weights from one trial of a search to the next."""

import copy
import dataclasses
import hashlib
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

_Result = TypeVar("_Result")


class WeightCache:
    """Arguments are compared by content, since each trial smooths and merges its float weights anew."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}

    def call(self, op: str, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """``function(*arguments)`` for the op of this name. The result is never shared with another op."""
        key = op, function, _content(arguments)
        if key not in self._results:
            self._results[key] = function(*arguments)
        result: _Result = copy.copy(self._results[key])
        return result


def _content(data: Any) -> Hashable:
    if isinstance(data, torch.Tensor):
        raw = data.detach().contiguous().flatten().view(torch.uint8).numpy()
        return data.dtype, data.shape, hashlib.sha256(raw.data).digest()
    if dataclasses.is_dataclass(data):
        return _content([getattr(data, field.name) for field in dataclasses.fields(data)])
    return tuple(map(_content, data)) if isinstance(data, list | tuple) else data
