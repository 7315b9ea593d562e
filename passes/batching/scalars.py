"""Evaluates integers, conditions and lists, as far as symbolic shapes decide them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..ir import Constant, Node, Value, types, writer
from ..ops import kinds
from ..ops.symbolic import Shape, Size, Symbol, product

_CONSTRUCTS = ("prim::ListConstruct", "prim::TupleConstruct")
_UNPACKS = ("prim::ListUnpack", "prim::TupleUnpack")
_ITEMS = ("aten::__getitem__", "prim::TupleIndex")
# A trace computes sizes with 0-d tensors.
_CONVERSIONS = {"prim::NumToTensor", *kinds.aten("Int IntImplicit ScalarImplicit")}
_KEEP_SIGN = kinds.aten("add mul floordiv floor_divide div")
_ARITHMETIC = _KEEP_SIGN | kinds.aten("sub remainder eq ne lt le gt ge Bool __not__ __and__ __or__")


@dataclass(frozen=True)
class Shaped:
    """A tensor of this shape."""

    shape: Shape


@dataclass(frozen=True)
class Outside:
    """The very tensor ``value`` from outside the region, which a branch has passed on."""

    value: Value


class SomeSizes:
    """A list of sizes, of unknown length."""


# A value is known as a Size, which may be a 0-d tensor, a bool, None, a Shaped, an Outside, SomeSizes, or a
# tuple of these for a list or a tuple. Anything else is ``...``, as for ``constant``.
Known = Any


def of_constant(value: Constant) -> Known:
    return _of_data(value.data)


def _of_data(data: Any) -> Known:
    if isinstance(data, torch.Tensor):
        if data.dim() == 0 and data.dtype == torch.int64:
            return Size.of(int(data))
        return ...
    if isinstance(data, list | tuple):
        return tuple(map(_of_data, data))
    return data if data is None or isinstance(data, bool) else Size.of(data) if isinstance(data, int) else ...


def varies(known: Known) -> bool:
    """Whether this would differ for a part of the batch."""
    if isinstance(known, Shaped):
        return any(not factor.is_fixed for axis in known.shape for factor in axis)
    if isinstance(known, tuple):
        return any(map(varies, known))
    return isinstance(known, Size) and not known.is_fixed


def rearranged(node: Node, operands: Sequence[Known]) -> list[Known] | None:
    """The results of an op that passes on, multiplies or exactly divides sizes. None for any other."""
    kind, first = node.kind, operands[0] if operands else None
    if kind in _CONSTRUCTS:
        return [tuple(operands)]
    if kind == "prim::unchecked_cast":
        return [first]
    if kind in ("aten::__is__", "aten::__isnot__") and operands[1] is None and first is not ...:
        return [(first is None) == (kind == "aten::__is__")]
    if isinstance(first, Shaped):
        return _query(node, tuple(map(product, first.shape)), operands)
    if isinstance(first, tuple):
        return _on_sequence(node, first, operands)
    if node.overload != "int" or not all(isinstance(x, Size) for x in operands):
        return None
    if kind == "aten::floordiv" and varies(first) and operands[1].coefficient:
        quotient = operands[0] / operands[1]
        return [quotient] if quotient.is_whole else None
    return [product(operands)] if kind == "aten::mul" else None


def _query(node: Node, sizes: tuple[Size, ...], operands: Sequence[Known]) -> list[Known] | None:
    if node.kind in ("aten::size", "prim::shape"):
        return [sizes] if len(operands) == 1 else _item(sizes, operands[1])
    if node.kind == "aten::len":
        return list(sizes[:1]) or None
    if node.kind in ("aten::dim", "aten::numel"):
        return [Size.of(len(sizes)) if node.kind == "aten::dim" else product(sizes)]
    if node.kind in ("prim::is_nested", "prim::dtype", "prim::device", "aten::is_floating_point"):
        return [...]
    return None


def _item(items: tuple[Known, ...], index: Known) -> list[Known] | None:
    position = index.constant if isinstance(index, Size) else None
    return [items[position]] if position is not None and -len(items) <= position < len(items) else None


def _on_sequence(node: Node, items: tuple[Known, ...], operands: Sequence[Known]) -> list[Known] | None:
    kind, rest = node.kind, operands[1:]
    if kind in _UNPACKS and len(items) == len(node.outputs):
        return list(items)
    if kind in _ITEMS:
        return _item(items, rest[0])
    if kind in ("aten::len", "aten::list"):
        return [Size.of(len(items)) if kind == "aten::len" else items]
    if kind == "aten::add" and isinstance(rest[0], tuple):
        return [items + rest[0]]
    if kind == "aten::slice" and all(isinstance(x, Constant) for x in node.inputs[1:]):
        return [items[slice(*(x and x.constant for x in rest))]]
    if kind in ("aten::eq", "aten::ne") and items == rest[0] and all(isinstance(x, Size) for x in items):
        return [kind == "aten::eq"]
    return None


class Arithmetic:
    """Computes with numbers that are the same for any part of the batch. Equal sums get equal symbols."""

    def __init__(self) -> None:
        self._symbols: dict[Hashable, Size] = {}

    def results(self, node: Node, operands: Sequence[Known]) -> list[Known]:
        if node.kind in _CONVERSIONS and isinstance(operands[0], Size):
            return [operands[0]]
        if node.kind in _ARITHMETIC and operands and all(isinstance(x, Size | bool) for x in operands[:2]):
            return [self._computed(node, operands)]
        return [self._of_unknown_shape(node, operands, value) for value in node.outputs]

    def _computed(self, node: Node, operands: Sequence[Known]) -> Known:
        arguments = [_data(value, known) for value, known in zip(node.inputs, operands, strict=True)]
        if not any(argument is ... for argument in arguments):
            return _of_data((writer.evaluate(node, arguments) or [...])[0])
        if node.kind == "aten::eq" and node.overload == "int" and _exceeds(*operands):
            return False
        is_rounded = node.kind != "aten::div" or (
            node.has_arg("rounding_mode") and node.const("rounding_mode")
        )
        is_integer = node.output.type == types.INT or (
            node.output.is_tensor and is_rounded in (True, "trunc", "floor")
        )
        if (
            node.kind not in _KEEP_SIGN
            or not is_integer
            or not all(isinstance(x, Size) for x in operands[:2])
        ):
            return _unknown(node.output)
        if node.kind == "aten::mul":
            return product(operands)
        if node.kind == "aten::add" and not isinstance(operands[-1], Size):
            return _unknown(node.output)
        if node.kind == "aten::add" and operands[1].constant == 0:
            return operands[0]
        symbol = Symbol(is_size=all(x.is_natural for x in operands if isinstance(x, Size)))
        return self._symbols.setdefault((node.kind, is_rounded, *operands), Size.of(symbol))

    def _of_unknown_shape(self, node: Node, operands: Sequence[Known], result: Value) -> Known:
        kind, is_list = node.kind, result.type == types.list_of(types.INT)
        is_listed = bool(operands) and all(
            _are_sizes(known)
            for x, known in zip(node.inputs, operands, strict=True)
            if x.type == types.list_of(types.INT)
        )
        if kind == "aten::size" or (
            is_list and is_listed and kind in kinds.aten("add slice list _infer_size")
        ):
            return SomeSizes() if is_list else _size(result, operands[1])
        if operands and isinstance(operands[0], SomeSizes) and kind in (*_UNPACKS, *_ITEMS):
            return _size(result, operands[1] if kind in _ITEMS else Size.of(node.outputs.index(result)))
        return _unknown(result)


def _exceeds(size: Size, other: Size) -> bool:
    """Whether the first is 0 or above the second, which is a positive constant."""
    return size.is_whole and size.is_natural and 0 < (other.constant or 0) < size.coefficient


def _are_sizes(known: Known) -> bool:
    if isinstance(known, tuple):
        return all(isinstance(item, Size) and item.is_natural for item in known)
    return isinstance(known, SomeSizes)


def _size(value: Value, axis: Known) -> Size:
    return Size.of(Symbol(value, axis.constant if isinstance(axis, Size) else None))


def _unknown(value: Value) -> Known:
    return Size.of(Symbol(is_size=False)) if value.type == types.INT else ...


def _data(value: Value, known: Known) -> Any:
    if isinstance(value, Constant):
        return value.data
    if isinstance(known, Size) and known.constant is not None:
        return torch.tensor(known.constant) if value.is_tensor else known.constant
    return known if isinstance(known, bool) else ...
