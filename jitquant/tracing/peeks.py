"""Watches for Python looking at a traced tensor, as in ``if x.size(1) > 8`` or ``int(x.max())``.

What Python then does with the value is not in the trace, so each peek may bake something in.
"""

import linecache
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_OF_TRUTH = frozenset({"__bool__", "is_nonzero"})
_OF_VALUES = frozenset("__int__ __index__ __float__ item tolist numpy __array__ equal allclose".split())
# A loop over a tensor unbinds it.
_INTO_PARTS = frozenset({"unbind", "split", "chunk"})


@dataclass(frozen=True)
class Peek:
    """``site`` names a line of source. ``seen`` is a traced copy of what that line looked at."""

    site: str
    is_branch: bool
    seen: Tensor


class Peeks(TorchFunctionMode):
    """Collects the peeks of a run. The branch with the number ``flipped`` is sent the other way."""

    def __init__(self, flipped: int | None = None) -> None:
        super().__init__()
        self.flipped = flipped
        self.found: list[Peek] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        result = function(*args, **(kwargs or {}))
        if name == "__len__" or name in _INTO_PARTS:
            length = result if name == "__len__" else len(result)
            self.found.append(Peek(_site(), False, torch.tensor(int(length))))
        elif name in _OF_TRUTH or name in _OF_VALUES:
            self.found.append(Peek(_site(), name in _OF_TRUTH, args[0].clone()))
            if len(self.found) - 1 == self.flipped:
                return not result
        return result


def _site() -> str:
    frame: FrameType = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in ("torch._tensor", "torch.overrides"):
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    source = linecache.getline(file, line).strip()
    return f"{Path(file).name}:{line}" + (f" (`{source}`)" if source else "")
