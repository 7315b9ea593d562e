"""Matches what a file holds to a method's parameters, and leaves labels out."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..passes.errors import CalibrationError
from ..passes.ir.signatures import Signature
from ..runtime.calls import required_names, sole_kind
from .arrays import ARRAYS

_LABELS = frozenset({"label", "labels", "target", "targets", "y", "class", "classes"})


def is_list_of_samples(content: Any, signature: Signature) -> bool:
    """Whether a sequence holds one item per sample, rather than one array per argument."""
    if not isinstance(content, list | tuple):
        return False
    if not all(isinstance(item, ARRAYS) for item in content):
        return True
    required = len(required_names(signature))
    if not required <= len(content) <= len(signature.arguments) + 1:
        return True
    alike = len({(item.ndim, item.dtype) for item in content}) == 1
    return required == 1 and alike and isinstance(content, list)


def matches(record: Any, signature: Signature) -> list[dict[str, Any]]:
    """The ways to pass ``record`` to the method, by parameter name, the likeliest first."""
    names, required = list(signature.positions), required_names(signature)
    container = sole_kind(signature)
    if isinstance(record, Mapping):
        if container == "DictType" and names[0] not in record:
            return [{names[0]: dict(record)}]
        return [_by_name(record, names, required)]
    values: Sequence[Any] = record if isinstance(record, list | tuple) else [record]
    # The last value may be a label.
    options = [v for v in (values, values[:-1]) if len(required) <= len(v) <= len(names)]
    if container in ("ListType", "TupleType"):
        options.append([list(values) if container == "ListType" else tuple(values)])
    if not options:
        raise CalibrationError(
            f"a sample has {len(values)} value(s), but the model takes ({', '.join(names)})"
        )
    return [dict(zip(names, option, strict=False)) for option in options]


def _by_name(record: Mapping[Any, Any], names: list[str], required: list[str]) -> dict[str, Any]:
    known = {name: record[name] for name in names if name in record}
    others = [key for key in record if key not in known and str(key).lower() not in _LABELS]
    # While a parameter has no value, an unknown key may be its name misspelt.
    if len(known) == len(names) or (not others and set(required) <= set(known)):
        return known
    if not known and len(others) == 1 and len(required) == 1:
        return {required[0]: record[others[0]]}
    raise CalibrationError(
        f"it holds {', '.join(map(str, list(record)[:8])) or 'nothing'}, but the model takes "
        f"({', '.join(names)}). Store each input under its parameter's name"
    )
