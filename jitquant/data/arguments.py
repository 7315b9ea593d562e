"""Matches what a file holds to a method's parameters, and leaves labels out."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..passes.errors import CalibrationError
from ..passes.notices import notify
from ..runtime.binding import Parameters
from .arrays import ARRAYS

_LABELS = frozenset({"label", "labels", "target", "targets", "y", "class", "classes"})
_BY_NAME = "To leave no doubt, store the values in a dict, under the parameters' names or as 'label'."


def is_list_of_samples(content: Any, parameters: Parameters) -> bool:
    """Whether a sequence holds one item per sample, rather than one array per argument."""
    if not isinstance(content, list | tuple):
        return False
    if not all(isinstance(item, ARRAYS) for item in content):
        return True
    names, required, sole_kind = parameters
    if not len(required) <= len(content) <= len(names) + 1:
        return True
    alike = len({(item.ndim, item.dtype) for item in content}) == 1
    are_samples = len(required) == 1 and alike and isinstance(content, list)
    if are_samples and 1 < len(content) <= len(names) and sole_kind == "TensorType":
        notify(
            f"A list of {len(content)} tensors is read as that many samples, though the model could take "
            f"them as ({', '.join(names[: len(content)])}). {_BY_NAME}"
        )
    return are_samples


def matches(record: Any, parameters: Parameters) -> list[dict[str, Any]]:
    """The ways to pass ``record`` to the method, by parameter name, the likeliest first."""
    names, _, container = parameters
    if isinstance(record, Mapping):
        return [{names[0]: dict(record)} if parameters.takes_whole(record) else _by_name(record, parameters)]
    values: Sequence[Any] = record if isinstance(record, list | tuple) else [record]
    # The last value may be a label.
    options = list(filter(parameters.fit, (values, values[:-1])))
    if container in ("ListType", "TupleType"):
        options.append([list(values) if container == "ListType" else tuple(values)])
    if not options:
        raise CalibrationError(
            f"a sample has {len(values)} value(s), but the model takes ({', '.join(names)})"
        )
    return [dict(zip(names, option, strict=False)) for option in options]


def warn_if_label_is_ambiguous(record: Any, taken: Mapping[str, Any], parameters: Parameters) -> None:
    """Warn if a record's last value was passed on but looks like a label, or dropped but looks like input."""
    if not isinstance(record, list | tuple) or len(record) < 2:
        return
    names, last, is_array = parameters.names, record[-1], isinstance(record[-1], ARRAYS)
    is_like_a_label = not is_array or all(size == 1 for size in last.shape[1:])
    if len(taken) == len(record) > len(parameters.required) and is_like_a_label:
        notify(f"A sample's last value is passed as {names[len(record) - 1]}, but may be a label. {_BY_NAME}")
    elif len(taken) == len(record) - 1 and taken[names[0]] is record[0] and not is_like_a_label:
        if len(record) <= len(names):
            notify(
                f"A sample's last value is dropped as a label, since the model refuses it as "
                f"{names[len(record) - 1]}. {_BY_NAME}"
            )
        elif isinstance(record[0], ARRAYS) and (last.shape, last.dtype) == (record[0].shape, record[0].dtype):
            notify(f"The last array is dropped as a label, though it is like the first. {_BY_NAME}")


def _by_name(record: Mapping[Any, Any], parameters: Parameters) -> dict[str, Any]:
    names, required, _ = parameters
    known = {name: record[name] for name in names if name in record}
    others = [key for key in record if key not in known and str(key).lower() not in _LABELS]
    # If a parameter has no value, an unknown key may be a misspelling of its name.
    if len(known) == len(names) or (not others and parameters.fit((), known)):
        return known
    if not known and len(others) == 1 and len(required) == 1:
        return {required[0]: record[others[0]]}
    raise CalibrationError(
        f"it holds {', '.join(map(str, list(record)[:8])) or 'nothing'}, but the model takes "
        f"({', '.join(names)}). Store each input under its parameter's name"
    )
