"""The definition of a composite op: several float ops that a target may run as one kernel."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..ir import namespaces, reader, types
from ..ir.patterns import Pattern
from ..ir.signatures import REQUIRED, Argument, Signature
from ..torchscript import FrontendError


@dataclass(frozen=True)
class Composite:
    """``patterns`` are its spellings. ``body`` is its meaning: a typed function that returns new tensors.

    Each parameter of the body takes the pattern's value of that name, or else its default. The first
    result is the pattern's root, and ``further_results`` name the values that the others replace.
    """

    body: Callable[..., Any]
    patterns: Sequence[Pattern]
    further_results: Sequence[str] = ()

    @property
    def name(self) -> str:
        return self.body.__name__

    @property
    def kind(self) -> str:
        return f"{namespaces.COMPOSITES}::{self.name}"

    @functools.cached_property
    def signature(self) -> Signature:
        declared = inspect.signature(self.body).parameters.values()
        arguments = tuple(
            Argument(given.name, value.type, REQUIRED if given.default is given.empty else given.default)
            for given, value in zip(declared, reader.read_function(self.body).parameters, strict=True)
        )
        results = (Argument("", types.TENSOR),) * (1 + len(self.further_results))
        return Signature(self.kind, "", arguments, results)

    def problem(self) -> str | None:
        """Why the body and the patterns do not fit each other, if they do not."""
        if not self.patterns or not all(isinstance(p, Pattern) and p.root_kinds() for p in self.patterns):
            return "it needs one pattern or more, each of which ends in an op"
        try:
            (returned,) = reader.read_function(self.body).results
        except (RuntimeError, OSError, FrontendError) as error:
            return f"TorchScript cannot compile it ({str(error).strip().splitlines()[0]})"
        parts = returned.type.elements() if returned.type.kind() == "TupleType" else [returned.type]
        if len(parts) != len(self.signature.returns) or not all(map(types.is_tensor, parts)):
            return f"it must return {len(self.signature.returns)} tensor(s): the root's, then further_results"
        needed = [argument.name for argument in self.signature.arguments if argument.default is REQUIRED]
        for pattern in self.patterns:
            for name in (*needed, *self.further_results):
                if name not in pattern.names():
                    return f"one of its patterns has no value named {name!r}"
        return None
