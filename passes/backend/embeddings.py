"""Embeddings on torch's own kernels. A plain lookup is a sum over bags of one row."""

from functools import partial

import torch
from torch import Tensor

from ..ir import Value
from ..quant.precision import Scheme
from ..quant.weights import RowwiseEmbedding
from . import input_checks
from .match import Match
from .target import Kernel

_MEAN = 1


def kernels(engines: frozenset[str] = frozenset()) -> dict[tuple[str, Scheme], Kernel]:
    label = "quantized::embedding_bag_{byte,4bit}_rowwise_offsets"
    return {
        ("embedding", Scheme.WEIGHT_ONLY): Kernel(label, partial(_embedding, engines)),
        ("embedding_bag", Scheme.WEIGHT_ONLY): Kernel(label, partial(_bag, engines)),
    }


def _sum_rows(match: Match, indices: Value, offsets: Value, **options: object) -> Value:
    weight = match.weight(RowwiseEmbedding)
    op = f"quantized::{weight.family(weight.bits)}_rowwise_offsets"
    rows = match.build.op(op, weight.packed, indices, offsets, **options)
    if weight.bits == 4 and weight.width % 2:
        rows = match.build.op("aten::contiguous", match.build.op("aten::narrow", rows, 1, 0, weight.width))
    return rows


def _checked_indices(match: Match, engines: frozenset[str]) -> Value:
    """The flattened indices. Builds without fbgemm, as for Arm, do not check their range."""
    indices = match.node.arg("indices")
    match.build.inline(input_checks.check_integers, indices)
    if "qnnpack" in engines:
        match.build.inline(input_checks.check_rows, indices, match.weights[0].shape[0])
    return match.build.inline(_flat_indices, indices)


def _embedding(engines: frozenset[str], match: Match) -> Value:
    build, indices = match.build, match.node.arg("indices")
    flat = _checked_indices(match, engines)
    rows = _sum_rows(match, flat, build.inline(_one_row_each, flat), include_last_offset=True)
    return build.inline(_shaped_like, rows, indices)


def _bag(engines: frozenset[str], match: Match) -> Value:
    build, node = match.build, match.node
    indices = _checked_indices(match, engines)
    build.inline(input_checks.check_integers, node.arg("offsets"))
    offsets = build.inline(_bag_limits, node.arg("offsets"), indices, node.arg("include_last_offset"))
    padding = node.const("padding_idx") if node.has_arg("padding_idx") else None
    if padding is not None:
        padding %= match.weights[0].shape[0]
    weights = build.inline(_row_weights, indices, node.arg("per_sample_weights"), padding)
    sums = _sum_rows(match, indices, offsets, per_sample_weights=weights, include_last_offset=True)
    return build.inline(_averaged, sums, indices, offsets, padding) if node.const("mode") == _MEAN else sums


def _flat_indices(indices: Tensor) -> Tensor:
    return indices.reshape(-1).long().contiguous()


def _one_row_each(indices: Tensor) -> Tensor:
    return torch.arange(indices.numel() + 1)


def _shaped_like(rows: Tensor, indices: Tensor) -> Tensor:
    return rows.view(list(indices.size()) + [rows.size(1)])


def _bag_limits(offsets: Tensor, indices: Tensor, has_last: bool) -> Tensor:
    limits = offsets.long().contiguous()
    return limits if has_last else torch.cat([limits, limits.new_full([1], indices.numel())])


def _row_weights(indices: Tensor, given: Tensor | None, padding: int | None) -> Tensor | None:
    weights = None if given is None else given.reshape(-1).float().contiguous()
    if padding is not None:
        counted = (indices != padding).float()
        weights = counted if weights is None else weights * counted
    return weights


def _averaged(sums: Tensor, indices: Tensor, limits: Tensor, padding: int | None) -> Tensor:
    if padding is not None:
        limits = torch.cat([limits.new_zeros([1]), (indices != padding).cumsum(0)])[limits]
    return sums / (limits[1:] - limits[:-1]).clamp(min=1).unsqueeze(1)
