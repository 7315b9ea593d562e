"""Brings what earlier releases stored up to date. No other module knows of old formats.

``tests/formats`` has a file of each kind from each release.
"""

from collections.abc import Mapping
from dataclasses import asdict, astuple
from typing import Any

import torch
from torch import Tensor

from ..ops import kinds
from ..quant.formats import AFFINE_INT4
from ..quant.plan import MERGED
from ..quant.precision import Precision, Scheme
from ..quant.request import USUAL_FORMATS, Origin, weight_only_format
from ..reasons import Reason

Row = dict[str, Any]


def manifest_from_format_1(content: Row) -> Row:
    """Format 1 spelled a precision as a scheme with flags, and a reason as a sentence."""
    if "plan" in content:
        content["plan"] = _plan(content["plan"])
    if "requests" in content:
        content["requests"] = list(map(_request, content["requests"]))
        content = {"custom": {}, "products": {}, "gauges": {}} | content
    return content


def _precision(row: Row, is_per_sample: bool) -> Precision:
    if row["scheme"] == "weight-only" and row.get("rotated"):
        return Precision.WEIGHT_ONLY_ROTATED
    if row["scheme"] != "dynamic" or not row.get("per_row"):
        return Precision(row["scheme"])
    if is_per_sample:
        return Precision.PER_SAMPLE
    return Precision.ROTATED if row.get("rotated") else Precision.PER_ROW


def _format(row: Row | None) -> Row | None:
    return row and {"searched" if name == "fitted" else name: value for name, value in row.items()}


def _request(row: Row) -> Row:
    origin = Origin.QCONFIG if row.get("weight") else Origin.RULE if row.get("pinned") else Origin.AUTOMATIC
    by_bits = weight_only_format(row.get("bits", 8))
    return row | {
        "precision": _precision(row, row.get("per_sample", False)).value,
        "weight_format": _format(row.get("weight_format")) or (by_bits and asdict(by_bits)),
        "origin": origin.value,
        "reason": astuple(Reason.plain(row.get("reason", ""))),
    }


def _plan(plan: Row) -> Row:
    rows = [_decision(dict(zip(plan["columns"], cells, strict=True)), plan) for cells in plan["decisions"]]
    return plan | {
        "groups": [],
        "tensors": plan["sites"],
        "columns": list(rows[0]) if rows else [],
        "decisions": [list(row.values()) for row in rows],
    }


def _decision(row: Row, plan: Row) -> Row:
    precision, reason = _precision(row, row["kind"] in kinds.CONVOLUTIONS), row.get("reason") or ""
    weight_format = _format(plan.get("weight_formats", {}).get(row["name"]))
    if row.get("kernel") == "quantized::embedding_bag_4bit_rowwise_offsets":
        weight_format = asdict(AFFINE_INT4)
    if weight_format is None and row.get("weight_bytes") and precision.scheme is not Scheme.FLOAT:
        weight_format = asdict(USUAL_FORMATS[precision.scheme][0])
    prefix = MERGED.removesuffix("{op}")
    merged_into = reason.removeprefix(prefix) if reason.startswith(prefix) else None
    return row | {
        "precision": precision.value,
        "weight_format": weight_format,
        "merged_into": merged_into,
        "reason": astuple(Reason(MERGED, op=merged_into) if merged_into else Reason.plain(reason)),
    }


def recorder_state(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The state of a recorder that saved all that it had, with sampled rows that nothing reads now."""
    kept = {name: tensor for name, tensor in state.items() if not name.endswith("hashed_rows")}
    has_run = any(name in state and state[name].any() for name in ("sums", "observer.counts"))
    return kept | ({"pooled": torch.tensor(True)} if has_run else {})


def gram_like(state: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A Gram matrix in blocks, as a whole matrix if it is to be merged with one. Format 1 had only those."""
    own, whole = state.get("sums", torch.empty(0)), other.get("sums", torch.empty(0))
    if not (own.dim() == 2 and own.shape[1] < len(own) and whole.shape == (len(own), len(own))):
        return dict(state)
    blocks = (block[:, : len(block)] for block in own.split(own.shape[1]))
    return {**state, "sums": torch.block_diag(*blocks)}
