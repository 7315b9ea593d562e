"""How requests and plans are written in a manifest.

The names of their fields are a format. To change one, raise ``manifest.FORMAT`` and add a migration.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict, astuple, fields
from typing import Any

from torch.jit import ScriptModule

from ..reasons import Reason
from .formats import WeightFormat
from .plan import Decision, Group, Plan, QuantizedTensor
from .precision import Precision
from .qparams import Channels, QParams
from .request import Origin, Request

Row = Mapping[str, Any]

# A request is stored as the configuration gave it, before any pass has refined it.
_REQUEST_FIELDS = ("precision", "activation", "weight", "reduce_range", "weight_format", "origin", "reason")
_DECISION_FIELDS = tuple(field.name for field in fields(Decision))
_READERS: dict[str, Callable[[Any], Any]] = {
    "precision": Precision,
    "origin": Origin,
    "weight_format": lambda row: WeightFormat(**row),
    "reason": lambda cells: Reason(cells[0], tuple(cells[1]), cells[2]),
}


def _cell(value: Any) -> Any:
    if isinstance(value, Precision | Origin):
        return value.value
    if isinstance(value, Reason):
        return astuple(value)
    return asdict(value) if isinstance(value, WeightFormat) else value


def _read(row: Row, names: tuple[str, ...], **readers: Callable[[Any], Any]) -> dict[str, Any]:
    """The known fields of a row. One that is missing or null keeps its default."""
    readers |= _READERS
    known = {name: row[name] for name in names if row.get(name) is not None}
    return {name: readers[name](cell) if name in readers else cell for name, cell in known.items()}


def write_request(request: Request, path_of: Callable[[ScriptModule], str]) -> Row:
    """The request's fields. An observer is given by its path in the prepared model."""
    values = {name: getattr(request, name) for name in _REQUEST_FIELDS}
    return {name: path_of(x) if isinstance(x, ScriptModule) else _cell(x) for name, x in values.items()}


def read_request(row: Row, observer_at: Callable[[str], Any]) -> Request:
    return Request(**_read(row, _REQUEST_FIELDS, activation=observer_at, weight=observer_at))


def write_plan(plan: Plan) -> Row:
    """The plan's fields. Decisions are rows under ``columns``, since a large model has thousands."""
    rows = [[_cell(getattr(d, name)) for name in _DECISION_FIELDS] for d in plan.decisions.values()]
    return vars(plan) | {
        "columns": _DECISION_FIELDS,
        "decisions": rows,
        "groups": list(map(asdict, plan.groups)),
        "tensors": {key: _write_tensor(tensor) for key, tensor in plan.tensors.items()},
    }


def read_plan(content: Row) -> Plan:
    rows = (dict(zip(content["columns"], cells, strict=True)) for cells in content["decisions"])
    tables = {
        "decisions": {row["name"]: Decision(**_read(row, _DECISION_FIELDS)) for row in rows},
        "groups": [Group(**row) for row in content["groups"]],
        "tensors": {key: _read_tensor(*cells) for key, cells in content["tensors"].items()},
    }
    return Plan(**_read({**content, **tables}, tuple(field.name for field in fields(Plan))))


def _write_tensor(tensor: QuantizedTensor) -> list[Any]:
    qparams = tensor.qparams
    return [qparams.scale, qparams.zero_point, qparams.top, tensor.dtype, *(qparams.channels or ())]


def _read_tensor(scale: float, zero_point: int, top: int, dtype: str, *per_channel: Any) -> QuantizedTensor:
    channels = Channels(per_channel[0], *map(tuple, per_channel[1:])) if per_channel else None
    return QuantizedTensor(QParams(scale, zero_point, top, channels=channels), dtype)
