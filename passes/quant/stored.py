"""How requests and plans are written in a manifest. The names here are the format; the dataclasses are not.

A reader ignores the fields that it does not know, and gives a missing optional field its default.
The first release refuses unknown fields, so write a later field only where it is not the default.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch.jit import ScriptModule

from .formats import AFFINE_INT4, WeightFormat
from .plan import Decision, Plan, Site
from .qparams import Channels, QParams
from .request import USUAL_FORMATS, Origin, Request, Scheme, weight_only_format

Row = Mapping[str, Any]


def write_request(request: Request, path_of: Callable[[ScriptModule], str]) -> Row:
    """The request's fields. An observer is given by its path in the prepared model."""
    row: dict[str, Any] = {
        "scheme": request.scheme.value,
        "activation": None if request.activation is None else path_of(request.activation),
        "weight": None if request.weight is None else path_of(request.weight),
        "reduce_range": request.reduce_range,
        "per_row": request.per_row,
        "bits": request.bits,
        "pinned": request.pinned,
        "reason": request.reason,
    }
    if request.weight_format is not None and request.weight_format != weight_only_format(request.bits):
        row["weight_format"] = _write_format(request.weight_format)
    if request.rotated:
        row["rotated"] = True
    if request.per_sample:
        row["per_sample"] = True
    return row


def read_request(row: Row, observer_at: Callable[[str], Any]) -> Request:
    activation, weight = row.get("activation"), row.get("weight")
    return Request(
        scheme=Scheme(row["scheme"]),
        activation=None if activation is None else observer_at(activation),
        weight=None if weight is None else observer_at(weight),
        reduce_range=row.get("reduce_range", False),
        per_row=row.get("per_row", False),
        weight_format=_read_format(row.get("weight_format")) or weight_only_format(row.get("bits", 8)),
        origin=_read_origin(row),
        reason=row.get("reason", ""),
        rotated=row.get("rotated", False),
        spares_convolutions=row.get("per_row", False) and not row.get("per_sample", False),
    )


def _write_format(weight_format: WeightFormat) -> Row:
    return {
        "bits": weight_format.bits,
        "group_size": weight_format.group_size,
        "symmetric": weight_format.symmetric,
        **({"fitted": True} if weight_format.fitted else {}),
    }


def _read_format(row: Row | None) -> WeightFormat | None:
    if row is None:
        return None
    return WeightFormat(row["bits"], row["group_size"], row["symmetric"], row.get("fitted", False))


def _usual_format(decision: Decision) -> WeightFormat | None:
    if decision.scheme is Scheme.FLOAT or not decision.weight_bytes:
        return None
    return USUAL_FORMATS[decision.scheme][0]


def _read_origin(row: Row) -> Origin:
    """Requests are stored as the configuration gave them, and only a qconfig gives a weight observer."""
    if row.get("weight") is not None:
        return Origin.QCONFIG
    return Origin.RULE if row.get("pinned", False) else Origin.AUTOMATIC


def write_plan(plan: Plan) -> Row:
    """The plan's fields. Decisions are rows under ``columns``, with null for a field that one leaves out."""
    rows = [_write_decision(decision) for decision in plan.decisions.values()]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    return {
        "target": plan.target,
        "oldest_torch": plan.oldest_torch,
        "columns": columns,
        "decisions": [[row.get(column) for column in columns] for row in rows],
        "sites": {key: _write_site(site) for key, site in plan.sites.items()},
        "libraries": plan.libraries,
        # The first release would refuse another column, but it ignores another key.
        "weight_formats": {
            decision.name: _write_format(decision.weight_format)
            for decision in plan.decisions.values()
            if decision.weight_format is not None and decision.weight_format != _usual_format(decision)
        },
        "other_weight_bytes": plan.other_weight_bytes,
        **({"repair": plan.repair} if plan.repair else {}),
    }


def read_plan(content: Row) -> Plan:
    plan = Plan(target=content["target"], oldest_torch=content.get("oldest_torch", ""))
    for cells in content["decisions"]:
        row = {name: cell for name, cell in zip(content["columns"], cells, strict=True) if cell is not None}
        plan.decisions[row["name"]] = _read_decision(row)
    plan.sites = {key: _read_site(cells) for key, cells in content["sites"].items()}
    plan.libraries = dict(content.get("libraries", {}))
    plan.other_weight_bytes = content.get("other_weight_bytes", 0)
    plan.repair = content.get("repair", "")
    for decision in plan.quantized():
        decision.weight_format = _format_of(decision, content.get("weight_formats"))
    return plan


def _format_of(decision: Decision, unusual: Row | None) -> WeightFormat | None:
    if unusual is not None:
        return _read_format(unusual.get(decision.name)) or _usual_format(decision)
    # The first release wrote no formats. Its 4-bit tables show only in their kernel.
    is_narrow = decision.kernel == "quantized::embedding_bag_4bit_rowwise_offsets"
    return AFFINE_INT4 if is_narrow else _usual_format(decision)


def _write_decision(decision: Decision) -> Row:
    return {
        "name": decision.name,
        "kind": decision.kind,
        "path": decision.path,
        "method": decision.method,
        "scheme": decision.scheme.value,
        "reason": decision.reason,
        "fused": decision.fused,
        "inputs": decision.inputs,
        "output": decision.output,
        "kernel": decision.kernel,
        "macs": decision.macs,
        "weight_bytes": decision.weight_bytes,
        "per_row": decision.per_row,
        "rescaled": decision.rescaled,
        **({"members": decision.members} if decision.members else {}),
        **({"has_float_kernel": True} if decision.has_float_kernel else {}),
        **({"rotated": True} if decision.rotated else {}),
    }


def _read_decision(row: Row) -> Decision:
    return Decision(
        name=row["name"],
        kind=row["kind"],
        path=row["path"],
        method=row["method"],
        scheme=Scheme(row["scheme"]),
        reason=row.get("reason", ""),
        fused=row.get("fused", []),
        inputs=row.get("inputs", []),
        output=row.get("output"),
        kernel=row.get("kernel", ""),
        macs=row.get("macs", 0),
        weight_bytes=row.get("weight_bytes", 0),
        per_row=row.get("per_row", False),
        rescaled=row.get("rescaled", False),
        members=row.get("members", []),
        has_float_kernel=row.get("has_float_kernel", False),
        rotated=row.get("rotated", False),
    )


def _write_site(site: Site) -> list[Any]:
    """[scale, zero point, top, dtype], and per channel also [axis, scales, zero points]."""
    qparams = site.qparams
    cells: list[Any] = [qparams.scale, qparams.zero_point, qparams.top, site.dtype]
    if qparams.channels is not None:
        cells += [qparams.channels.axis, qparams.channels.scales, qparams.channels.zero_points]
    return cells


def _read_site(cells: list[Any]) -> Site:
    """Later cells may follow the seven, of which the last three are then null for a whole tensor."""
    padded: list[Any] = [*cells, None, None, None]
    scale, zero_point, top, dtype, axis, scales, zero_points = padded[:7]
    channels = None if axis is None else Channels(axis, tuple(scales), tuple(zero_points))
    return Site(QParams(scale=scale, zero_point=zero_point, top=top, channels=channels), dtype=dtype)
