"""Matches what a file holds to a method's parameters, and leaves labels out."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..passes.errors import CalibrationError
from ..passes.ir import types
from ..passes.ir.signatures import Signature
from ..passes.notices import notify
from ..runtime.calls import required_names, sole_kind
from .arrays import ARRAYS

_LABELS = frozenset({"label", "labels", "target", "targets", "y", "class", "classes"})
_BY_NAME = "To leave no doubt, store the values in a dict, under the parameters' names or as 'label'."


def takes_a_list_of_tensors(signature: Signature) -> bool:
    return sole_kind(signature) == "ListType" and signature.arguments[0].type == types.list_of(types.TENSOR)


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
    are_samples = required == 1 and alike and isinstance(content, list)
    if are_samples and 1 < len(content) <= len(signature.arguments) and sole_kind(signature) == "TensorType":
        notify(
            f"A list of {len(content)} tensors is read as that many samples, though the model could take "
            f"them as ({', '.join(list(signature.positions)[: len(content)])}). {_BY_NAME}"
        )
    return are_samples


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


def warn_if_label_is_in_doubt(record: Any, taken: Mapping[str, Any], signature: Signature) -> None:
    """The last of a record's unnamed values was ``taken`` or dropped. Say so if it looks like the other."""
    if not isinstance(record, list | tuple) or len(record) < 2:
        return
    names, last, is_array = list(signature.positions), record[-1], isinstance(record[-1], ARRAYS)
    is_like_a_label = not is_array or all(size == 1 for size in last.shape[1:])
    if len(taken) == len(record) > len(required_names(signature)) and is_like_a_label:
        notify(f"A sample's last value is passed as {names[len(record) - 1]}, but may be a label. {_BY_NAME}")
    elif len(taken) == len(record) - 1 and taken[names[0]] is record[0] and not is_like_a_label:
        if len(record) <= len(names):
            notify(
                f"A sample's last value is dropped as a label, since the model refuses it as "
                f"{names[len(record) - 1]}. {_BY_NAME}"
            )
        elif isinstance(record[0], ARRAYS) and (last.shape, last.dtype) == (record[0].shape, record[0].dtype):
            notify(f"The last array is dropped as a label, though it is like the first. {_BY_NAME}")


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
