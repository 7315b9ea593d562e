"""The shape functions of the float ops, whose kernels may decline a call.

Each gives None where its kernel declines for the dtypes, sizes or strides of the arguments. Attention and
norms also decline values such as NaN, which no shape function can know, so compilers must be given their
``exported`` overloads.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .meta import Meta, Size, contiguous, elementwise, is_known, typical

Sizes = Sequence[Size]

# The library's kMaxKeys.
_MAX_KEYS = 1 << 23


class _Declined(Exception):
    """The kernel does not take the call."""


def _require(condition: Any) -> None:
    if not condition:
        raise _Declined


def _or_declined(function: Callable[..., Any], declined: Any = None) -> Callable[..., Any]:
    @functools.wraps(function)
    def shape_function(**arguments: Any) -> Any:
        try:
            return function(**arguments)
        except _Declined:
            return declined

    return shape_function


class _Heads(NamedTuple):
    """An operand as (batch, head, position, feature). One of a lower rank has leading axes of size 1."""

    rank: int
    shape: Sizes
    strides: Sequence[int]

    @property
    def has_dense_rows(self) -> bool:
        return self.strides[3] == 1 or is_known(self.shape[3] == 1)

    @property
    def has_heads_inside(self) -> bool:
        return self.rank > 2 and self.strides[1] < self.strides[2]


def _is_plain(x: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    return x.layout == torch.strided and x.device.type == "cpu" and x.dtype == dtype


def _is_empty(shape: Sizes) -> bool:
    return any(is_known(size == 0) for size in shape)


def _inferred(shape: Sizes, elements: Size) -> list[Size]:
    """The shape with its -1 replaced, as ``reshape`` does."""
    given = [size for size in shape if not is_known(size == -1)]
    _require(len(given) >= len(shape) - 1 and not any(is_known(size < 1) for size in given))
    product = math.prod(given)
    _require(elements == product if len(given) == len(shape) else elements % product == 0)
    return [elements // product if is_known(size == -1) else size for size in shape]


def _heads(x: Tensor, view: Sizes = (), dtype: torch.dtype = torch.float32) -> _Heads:
    _require(_is_plain(x, dtype))
    if list(view) in ([], [-1]):
        _require(x.dim() <= 4)
        missing = 4 - x.dim()
        return _Heads(x.dim(), [1] * missing + list(x.shape), [0] * missing + list(map(typical, x.stride())))
    _require(len(view) == 7 and x.dim() > 0 and not _is_empty(x.shape) and view[0] in (-1, x.dim() - 1))
    start, columns = view[1], x.size(-1)
    width = columns if is_known(view[2] == -1) else view[2]
    _require(start >= 0 and width >= 1 and start + width <= columns)
    batch, positions, heads, features = _inferred(view[3:], math.prod(x.shape[:-1]) * width)
    _require(width == columns or heads * features == width)
    row = typical(heads * features if width == columns else columns)
    return _Heads(
        4, [batch, heads, positions, features], [typical(positions) * row, typical(features), row, 1]
    )


def _require_broadcast(x: _Heads, rank: int, shape: Sizes) -> None:
    pairs = zip(x.shape, shape, strict=True)
    _require(x.rank <= rank and all(is_known(own == 1) or own == size or own == 1 for own, size in pairs))


def _dense(rank: int, shape: Sizes, heads_inside: bool) -> Meta:
    order = [0, 2, 1, 3] if heads_inside else [0, 1, 2, 3]
    return Meta(shape[4 - rank :], torch.float32, [axis - (4 - rank) for axis in order if axis >= 4 - rank])


def _attend(
    operands: Sequence[_Heads],
    masks: Sequence[_Heads],
    repeats: int,
    is_grouped: bool,
    heads_inside: bool,
    shape: Sizes | None,
) -> Meta:
    query, key, value = operands
    rank, (batch, heads, positions, features) = query.rank, query.shape
    _, key_heads, keys, _ = key.shape
    _require(rank >= (3 if is_grouped else 2) and key.rank == value.rank == rank)
    _require(rank == 4 or (repeats == 1 and shape is None))
    _require(not any(_is_empty(x.shape) for x in operands) and not is_known(keys > _MAX_KEYS))
    _require(1 <= repeats <= heads)
    shared = key_heads * repeats
    _require(is_known(shared == 1) or (heads % shared == 0 if is_grouped else heads == shared))
    _require(key.shape[3] == features and value.shape[1] == key_heads and value.shape[2] == keys)
    for x in (key, value):
        _require_broadcast(x, rank, [batch, *x.shape[1:]])
    for mask in masks:
        _require_broadcast(mask, rank, [batch, heads, positions, keys])
    if shape is None:
        return _dense(rank, [batch, heads, positions, value.shape[3]], heads_inside)
    swapped = [batch, positions, heads, value.shape[3]]
    return contiguous(_inferred(shape, math.prod(swapped)) if shape else swapped)


def _operands(arguments: dict[str, Any]) -> list[_Heads]:
    return [_heads(arguments[name], arguments[f"{name}_view"]) for name in ("query", "key", "value")]


def attention(
    mask: Tensor | None, is_causal: bool, enable_gqa: bool, repeats: int, shape: Sizes | None, **others: Any
) -> Meta:
    operands, masks = _operands(others), []
    if mask is not None:
        _require(not is_causal and mask.dim() >= 2)
        masks = [_heads(mask, dtype=torch.bool if mask.dtype == torch.bool else torch.float32)]
    return _attend(operands, masks, repeats, enable_gqa, operands[0].has_heads_inside, shape)


def eager_attention(
    bias: Tensor | None,
    second_bias: Tensor | None,
    hidden: Tensor | None,
    fill: float,
    is_key_transposed: bool,
    repeats: int,
    shape: Sizes | None,
    **others: Any,
) -> Meta:
    query, key, value = _operands(others)
    _require(not torch.finfo(torch.float32).max < abs(fill) < torch.finfo(torch.float64).max)
    if is_key_transposed:
        key = key._replace(shape=[*key.shape[:2], key.shape[3], key.shape[2]])
    typed = (bias, torch.float32), (second_bias, torch.float32), (hidden, torch.bool)
    masks = [_heads(mask, dtype=dtype) for mask, dtype in typed if mask is not None]
    return _attend([query, key, value], masks, repeats, False, False, shape)


def rotary(x: Tensor, x_view: Sizes, cos: Tensor, sin: Tensor, axis: int, half: int | None) -> Meta:
    heads = _heads(x, x_view)
    features = heads.shape[3]
    _require(axis in (-1, heads.rank - 1) and features % 2 == 0 and half in (None, features // 2))
    _require(not _is_empty(heads.shape) and heads.has_dense_rows)
    for table in map(_heads, (cos, sin)):
        _require_broadcast(table, heads.rank, heads.shape)
        _require(table.shape[3] == features and table.has_dense_rows)
    return _dense(heads.rank, heads.shape, heads.has_heads_inside)


def append(cache: Tensor, x: Tensor, x_view: Sizes) -> Meta:
    old, new = _heads(cache), _heads(x, x_view)
    _require(old.rank == new.rank == 4 and old.has_dense_rows and new.has_dense_rows)
    _require(all(old.shape[axis] == new.shape[axis] for axis in (0, 1, 3)) and not _is_empty(new.shape))
    batch, heads, positions, features = old.shape
    return contiguous([batch, heads, positions + new.shape[2], features])


def normalize(
    x: Tensor,
    residual: Tensor | None,
    shape: Sizes,
    weight: Tensor | None,
    bias: Tensor | None,
    is_centred: bool,
    keeps_sum: bool,
    **_: Any,
) -> tuple[Meta, Meta | None]:
    _require(_is_plain(x) and x.dim() > 0 and not _is_empty(x.shape))
    _require(not shape or tuple(shape) == x.shape[-1:])
    _require(all(_is_plain(v) and v.shape == x.shape[-1:] for v in (weight, bias) if v is not None))
    if residual is None:
        _require(not keeps_sum)
    else:
        _require(_is_plain(residual) and residual.dim() == x.dim() and not _is_empty(residual.shape))
        _require(not is_known(residual.size(-1) != x.size(-1)))
        for sizes in zip(x.shape, residual.shape, strict=True):
            _require(not is_known(sizes[0] != sizes[1]) or any(is_known(size == 1) for size in sizes))
    if (keeps_sum or not is_centred) and x.dim() > 3:
        _require(not (typical(x.size(1)) > 1 and typical(x.stride(1)) == 1))
    y = contiguous(x.shape if residual is None else elementwise([x, residual], x.dtype).shape)
    return y, y if keeps_sum else None


SHAPE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "attention": _or_declined(attention),
    "attention_int16": _or_declined(attention),
    "eager_attention_int16": _or_declined(eager_attention),
    "eager_attention": _or_declined(eager_attention),
    "rotary": _or_declined(rotary),
    "append": _or_declined(append),
    "normalize": _or_declined(normalize, (None, None)),
}
