"""Numbers that TorchScript holds in tensors, and numbers that it reads from tensors.

``torch.export`` knows a size as a symbol, and knows nothing of a tensor's values. So the interpreter keeps
sizes out of tensors, although a trace computes with them there. And it keeps values in tensors, although a
script turns them into Python numbers.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

_DTYPES = {"BoolType": torch.bool, "IntType": torch.int64, "FloatType": torch.float64}
_KINDS = {bool: torch.bool, torch.SymBool: torch.bool, int: torch.int64, torch.SymInt: torch.int64}


@dataclass(frozen=True, eq=False)
class RuntimeScalar:
    """A number that depends on a tensor's values. It stays in a 0-d tensor until an op needs it."""

    tensor: Tensor

    def __eq__(self, other: object) -> bool:
        """A search in a list or a dict would otherwise take it to equal nothing."""
        raise NotImplementedError("it looks for a number that depends on a tensor's values.")

    @classmethod
    def of(cls, tensor: Tensor, type_kind: str) -> "RuntimeScalar":
        """The only element of ``tensor``, as a number of this TorchScript type."""
        tensor, dtype = tensor.reshape([]) if tensor.dim() else tensor, _DTYPES.get(type_kind, tensor.dtype)
        # Some devices have no float64, and a float32 is exact in it anyway.
        is_kept = dtype == tensor.dtype or (dtype.is_floating_point and tensor.is_floating_point())
        return cls(tensor if is_kept else tensor.to(dtype))


pytree.register_pytree_node(
    RuntimeScalar, lambda scalar: ([scalar.tensor], None), lambda items, _: RuntimeScalar(*items)
)


def as_tensor(number: Any) -> Tensor:
    if isinstance(number, RuntimeScalar):
        return number.tensor
    return torch.scalar_tensor(number, dtype=_KINDS.get(type(number), torch.float64))


def as_argument(data: Any) -> Any:
    """An op's argument, in which each ``RuntimeScalar`` has become a symbol."""
    if isinstance(data, list):
        return list(map(as_argument, data))
    return data.tensor.item() if isinstance(data, RuntimeScalar) else data


def _compare(test: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """A size gets bounds only from comparisons with integers."""

    def compare(left: Any, right: Any) -> Any:
        if isinstance(left, torch.SymInt) and isinstance(right, float):
            if math.isinf(right):
                return test(0, right)
            right = int(right) if right.is_integer() else right
        if isinstance(left, torch.SymBool) and isinstance(right, bool):
            return left if test(True, right) else torch.sym_not(left)
        return test(left, right)

    return compare


def _divide(left: Any, right: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return left / right
    is_whole = isinstance(left, int | torch.SymInt) and isinstance(right, int | torch.SymInt)
    if rounding_mode == "floor" or (is_whole and left >= 0 and right > 0):
        return left // right
    return math.trunc(left / right)


def _rounded(number: Any, step: int) -> Any:
    """``floor`` for a step of -1 and ``ceil`` for 1, by way of ``trunc``, which alone torch can save."""
    whole = math.trunc(number)
    if isinstance(number, int | torch.SymInt) or step * number <= 0:
        return whole
    # This is 1 for any fraction that a double beside a size can hold.
    return whole + step * torch.sym_min(1, math.trunc((number - whole) * step * 2.0**60))


_SHARED = {
    **{name: getattr(operator, name) for name in "add sub mul neg abs pow floordiv __and__ __or__".split()},
    "remainder": operator.mod,
}
_COMPARISONS = "eq ne lt le gt ge".split()

# By op name, for numbers that are plain or symbolic.
ON_SYMBOLS: dict[str, Callable[..., Any]] = {
    **_SHARED,
    **{name: _compare(getattr(operator, name)) for name in _COMPARISONS},
    **dict.fromkeys(["Int", "IntImplicit"], torch.sym_int),
    **dict.fromkeys(["Float", "FloatImplicit"], torch.sym_float),
    "Bool": lambda x: x if isinstance(x, bool | torch.SymBool) else x != 0,
    "__not__": torch.sym_not,
    "div": _divide,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "floor": partial(_rounded, step=-1),
    "ceil": partial(_rounded, step=1),
    "abs": lambda x: torch.sym_max(x, -x),
    "sqrt": torch.sym_sqrt,
    "__range_length": lambda start, stop, step: torch.sym_max(0, -((start - stop) // step)),
    "__derive_index": lambda index, start, step: start + index * step,
}

# By op name, for numbers of which one is a ``RuntimeScalar``.
ON_TENSORS: dict[str, Callable[..., Any]] = {
    **_SHARED,
    **{name: getattr(operator, name) for name in _COMPARISONS},
    **{name: getattr(torch, name) for name in "div floor ceil sqrt log exp isfinite isnan isinf".split()},
    **dict.fromkeys(["Bool", "Int", "Float"], lambda x: x),
    "__not__": torch.logical_not,
    "min": torch.minimum,
    "max": torch.maximum,
}

_CASTS = {0: "Int", 1: "Int", 2: "Int", 3: "Int", 4: "Int", 6: "Float", 7: "Float", 11: "Bool"}


def traced_result(name: str, operands: Sequence[Any]) -> Any:
    """The number that a tensor op gives for 0-d tensors that hold these numbers, or None if it is unknown."""
    if name in ("clone", "detach", "contiguous"):
        return operands[0]
    if name == "to":
        cast = _CASTS.get(next((x for x in operands[1:] if type(x) is int), -1))
        # An integer compares and divides as its float does, and keeps its bounds.
        return operands[0] if cast == "Float" else cast and ON_SYMBOLS[cast](operands[0])
    if name in ("add", "sub", "rsub"):
        left, right = reversed(operands[:2]) if name == "rsub" else operands[:2]
        return ON_SYMBOLS[name.removeprefix("r")](left, right * operands[2])
    function = ON_SYMBOLS.get("floordiv" if name == "floor_divide" else name)
    return None if function is None or name in ("min", "max") else function(*operands)
