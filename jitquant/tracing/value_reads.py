"""Watches for Python looking at a traced tensor, as in ``if x.size(1) > 8`` or ``int(x.max())``.

What Python then does with the answer is not in the trace, so each peek may bake something in.
"""

import linecache
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_READERS = "__bool__ is_nonzero __int__ __index__ __float__ item tolist numpy __array__".split()
# For each function that gives Python an answer, the same answer as a tensor that the tracer follows.
_AS_TENSOR: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_READERS, lambda x, *_, **__: x),
    "__len__": lambda x: x.size(0),
    "__contains__": lambda x, item: (x == item).any(),
    "equal": lambda x, other: x.shape == other.shape and (x == other).all(),
    "allclose": lambda *args, **kwargs: torch.isclose(*args, **kwargs).all(),
}
# Their answer is a number of parts, which the trace checks by itself. A loop over a tensor unbinds it.
_INTO_PARTS = frozenset({"unbind", "split", "chunk"})


@dataclass(frozen=True)
class Peek:
    """``site`` names a line of ``code``. ``seen`` is a traced copy of the ``answer`` that it got."""

    site: str
    code: CodeType
    answer: Any
    seen: Tensor

    @property
    def is_branch(self) -> bool:
        return isinstance(self.answer, bool)


@dataclass(frozen=True)
class Lie:
    """Another ``answer`` for the peek with this ``number``. With ``steps``, the run must still take those."""

    number: int
    answer: Any
    steps: Sequence[Hashable] | None = None


class Diverged(BaseException):
    """A lie changed what the model does. It is no Exception, which the model might catch."""


class Peeks(TorchFunctionMode):
    """Collects the peeks of a run, and its ``steps``: each op, with the arguments that are no tensors."""

    def __init__(self, lie: Lie | None = None) -> None:
        super().__init__()
        self.lie = lie
        self.found: list[Peek] = []
        self.steps: list[Hashable] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if function is torch._assert:
            # Torch 2.16 hands over the whole call, and this mode is off inside it.
            with self:
                return _assert(*args, **kwargs)
        if name not in _AS_TENSOR and name not in ("__get__", "size", "dim", "__format__", "__repr__"):
            self._take_step((name, _outline(args), _outline(list(kwargs.values()))))
        result = function(*args, **kwargs)
        if name in _INTO_PARTS:
            self.found.append(Peek(*_caller(), None, torch.tensor(len(result))))
        elif name in _AS_TENSOR:
            seen = _AS_TENSOR[name](*args, **kwargs)
            # The tracer makes a tensor of a length.
            answer = int(result) if name == "__len__" else result
            self.found.append(
                Peek(*_caller(), answer, seen.clone() if torch.is_tensor(seen) else torch.tensor(seen))
            )
            if self.lie and self.lie.number == len(self.found) - 1:
                return self.lie.answer
        return result

    def _take_step(self, step: Hashable) -> None:
        index = len(self.steps)
        if self.lie and self.lie.steps is not None and list(self.lie.steps[index : index + 1]) != [step]:
            raise Diverged
        self.steps.append(step)


def _assert(condition: Any, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _outline(data: Any) -> Hashable:
    if isinstance(data, slice):
        data = data.start, data.stop, data.step
    if isinstance(data, tuple | list):
        return tuple(map(_outline, data))
    return repr(data) if isinstance(data, int | float | str) else None


def raiser_of(error: BaseException) -> CodeType | None:
    frames = error.__traceback__
    while frames and frames.tb_next:
        frames = frames.tb_next
    return _code_of(frames.tb_frame) if frames else None


def _code_of(frame: FrameType) -> CodeType:
    """Before torch 2.16, only some calls of ``torch._assert`` reach ours, so the two count as one."""
    return torch._assert.__code__ if frame.f_code is _assert.__code__ else frame.f_code


def _caller() -> tuple[str, CodeType]:
    frame: FrameType = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in ("torch._tensor", "torch.overrides"):
        frame = frame.f_back
    code = _code_of(frame)
    # Helpers such as torch._assert serve many lines.
    while frame.f_back and frame.f_globals.get("__name__") in ("torch", "torch.overrides", __name__):
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    source = linecache.getline(file, line).strip()
    return f"{Path(file).name}:{line}" + (f" (`{source}`)" if source else ""), code
