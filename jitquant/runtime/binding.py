"""The rule by which a sample becomes a method's arguments, for compiled and for eager methods."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..passes.ir.signatures import REQUIRED, Signature


class Parameters(NamedTuple):
    """A method's parameters. With only one ``required``, ``sole_kind`` is the kind of its type, if known."""

    names: list[str]
    required: list[str]
    sole_kind: str | None = None

    @classmethod
    def of(cls, signature: Signature) -> "Parameters":
        required = [argument.name for argument in signature.arguments if argument.default is REQUIRED]
        sole_kind = signature.arguments[0].type.kind() if len(required) == 1 else None
        return cls(list(signature.positions), required, sole_kind)

    def takes_whole(self, sample: Any) -> bool:
        """Whether the sample is one argument, rather than a sequence or a mapping of them."""
        if isinstance(sample, Mapping):
            return self.sole_kind == "DictType" and self.required[0] not in sample
        if not isinstance(sample, tuple | list):
            return True
        if self.sole_kind == "TupleType":
            return not isinstance(next(iter(sample), None), tuple | list)
        return self.sole_kind == "ListType" and isinstance(sample, list)

    def unpack(self, sample: Any, has_labels: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Positional and keyword arguments. With ``has_labels``, drop unknown keys or an extra last value."""
        if self.takes_whole(sample):
            return (dict(sample) if isinstance(sample, Mapping) else sample,), {}
        if isinstance(sample, Mapping):
            return (), {key: value for key, value in sample.items() if key in self.names or not has_labels}
        is_labelled = has_labels and len(sample) == len(self.required) + 1 > 1
        return tuple(sample[:-1] if is_labelled else sample), {}

    def fit(self, args: Sequence[Any], keywords: Iterable[Any] = ()) -> bool:
        given = {*self.names[: len(args)], *keywords}
        return len(args) <= len(self.names) and set(self.required) <= given <= set(self.names)
