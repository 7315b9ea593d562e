"""Records data-dependent reads of traced tensors, as in ``if x.size(1) > 8`` or ``int(x.max())``.

What Python then does with the value is not in the trace, so each read may bake in a branch or a constant.
"""

import linecache
import sys
import traceback
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_READERS = "__bool__ is_nonzero __int__ __index__ __float__ item tolist numpy __array__".split()
# For each function that returns a Python value, the same value as a tensor that the tracer follows.
_AS_TENSOR: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_READERS, lambda x, *_, **__: x),
    "__len__": lambda x: x.size(0),
    "__contains__": lambda x, item: (x == item).any(),
    "equal": lambda x, other: x.shape == other.shape and (x == other).all(),
    "allclose": lambda *args, **kwargs: torch.isclose(*args, **kwargs).all(),
}
# These read a number of parts, which the trace checks by itself. A loop over a tensor unbinds it.
_INTO_PARTS = frozenset({"unbind", "split", "chunk"})


@dataclass(frozen=True)
class ValueRead:
    """One read, at a ``location`` in ``code``. ``traced`` is the ``value`` as a traced tensor."""

    location: str
    code: CodeType
    value: Any
    traced: Tensor

    @property
    def is_branch(self) -> bool:
        return isinstance(self.value, bool)


@dataclass(frozen=True)
class ForcedRead:
    """Overrides the ``value`` of the read at this ``index``. With ``ops``, the run must match those."""

    index: int
    value: Any
    ops: Sequence[Hashable] | None = None


class Diverged(BaseException):
    """A forced value changed the ops that run. It is not an Exception, which the model might catch."""


class ReadRecorder(TorchFunctionMode):
    """Collects the reads of a run, and its ``ops``: each op, with its non-tensor arguments."""

    def __init__(self, forced: ForcedRead | None = None) -> None:
        super().__init__()
        self.forced = forced
        self.reads: list[ValueRead] = []
        self.ops: list[Hashable] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if function is torch._assert:
            # Torch 2.16 hands over the whole call, and this mode is off inside it.
            with self:
                return _assert(*args, **kwargs)
        if name not in _AS_TENSOR and name not in ("__get__", "size", "dim", "__format__", "__repr__"):
            self._record_op((name, _outline(args), _outline(list(kwargs.values()))))
        result = function(*args, **kwargs)
        if name in _INTO_PARTS:
            self.reads.append(ValueRead(*_caller(), None, torch.tensor(len(result))))
        elif name in _AS_TENSOR:
            traced = _AS_TENSOR[name](*args, **kwargs)
            # The tracer makes a tensor of a length.
            value = int(result) if name == "__len__" else result
            traced = traced.clone() if torch.is_tensor(traced) else torch.tensor(traced)
            self.reads.append(ValueRead(*_caller(), value, traced))
            if self.forced and self.forced.index == len(self.reads) - 1:
                return self.forced.value
        return result

    def _record_op(self, op: Hashable) -> None:
        index = len(self.ops)
        if self.forced and self.forced.ops is not None and list(self.forced.ops[index : index + 1]) != [op]:
            raise Diverged
        self.ops.append(op)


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
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return _code_of(frames[-1]) if frames else None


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
