"""A rule selects ops and says what to do with them."""

import difflib
import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from ..passes import Program
from ..passes.errors import ConfigError
from ..passes.ir import Node
from ..passes.ops import kinds, table
from ..passes.quant.precision import Precision, Scheme

_DYNAMIC = tuple(precision.value for precision in Precision if precision.scheme is Scheme.DYNAMIC)
SCHEME_NAMES = ("auto", "static", "static-winograd", *_DYNAMIC, "float16", "weight-only", "float")
SELECTORS = ("path", "regex", "module_type", "op", "method", "name")
_LOW_BIT_SCHEMES = (*_DYNAMIC, "weight-only")

# Simplification renames these ops before rules are applied.
_CANONICAL_OPS = {"iadd": "add", "imul": "mul", "relu6": "hardtanh", "concat": "cat", "concatenate": "cat"}


@dataclass(frozen=True, repr=False)
class Rule:
    """Applies ``use`` to the ops that meet all the selectors given. Of several rules, the last wins.

    Args:
        use: None for float, a qconfig, or one of "auto", "static", "static-winograd", "dynamic",
            "dynamic-per-row", "dynamic-rotated", "dynamic-per-sample", "float16", "weight-only" and "float".
        path: A module's dotted path, or a glob. It covers the modules inside too, as do the next two.
        regex: A pattern for a module's whole path.
        module_type: A module's exact class, or the name of one.
        op: An op such as "conv2d" or ``torch.add``, or the name of an op definition such as "conv".
        method: A public method of the model.
        name: One op, by the name that reports give it, such as "layer1.0.conv1:conv2d".
        bits: 8 or 4, for the weights of embeddings and linear layers under "weight-only" or a dynamic scheme.
    """

    use: Any
    _: KW_ONLY
    path: str | None = None
    regex: str | None = None
    module_type: type | str | None = None
    op: str | Callable[..., Any] | None = None
    method: str | None = None
    name: str | None = None
    bits: int = 8

    def __post_init__(self) -> None:
        if isinstance(self.module_type, type):
            object.__setattr__(self, "module_type", qualified_name(self.module_type))
        if callable(self.op) and not isinstance(self.op, type):
            object.__setattr__(self, "op", getattr(self.op, "__name__", self.op))
        for selector, value in self.selectors.items():
            if not isinstance(value, str):
                raise ConfigError(f"A rule's {selector} must be a string, not {value!r}.")
        if self.use is not None and not is_qconfig(self.use) and self.use not in SCHEME_NAMES:
            raise ConfigError(
                f"A rule cannot use {self.use!r}. Give None for float, a qconfig, or one of: "
                f"{', '.join(SCHEME_NAMES)}."
            )
        if type(self.bits) is not int or self.bits not in ((4, 8) if self.use in _LOW_BIT_SCHEMES else (8,)):
            raise ConfigError(
                f'bits is 8, or 4 with "weight-only" or "dynamic"; got {self.bits!r} with {self.use!r}.'
            )
        try:
            re.compile(self.regex or "")
        except re.error as error:
            raise ConfigError(f"The regex {self.regex!r} is not valid: {error}.") from error

    def __repr__(self) -> str:
        use = "<qconfig>" if is_qconfig(self.use) else repr(self.use)
        settings = self.selectors | ({} if self.bits == 8 else {"bits": self.bits})
        return f"Rule({', '.join([use, *(f'{key}={value!r}' for key, value in settings.items())])})"

    @property
    def selectors(self) -> dict[str, Any]:
        return {key: value for key in SELECTORS if (value := getattr(self, key)) is not None}


def is_qconfig(candidate: object) -> bool:
    return hasattr(candidate, "activation") and hasattr(candidate, "weight")


def qualified_name(cls: type) -> str:
    """What TorchScript calls a class, less its ``__torch__`` prefix."""
    return cls.__name__ if cls.__module__ == "__main__" else f"{cls.__module__}.{cls.__name__}"


def is_named(class_name: str, wanted: str) -> bool:
    """``wanted`` may leave out leading packages, or go through ``torch.nn``."""
    package, _, short = wanted.rpartition(".")
    if package in ("nn", "torch.nn") and isinstance(cls := getattr(torch.nn, short, None), type):
        wanted = qualified_name(cls)
    return f".{class_name}".endswith(f".{wanted}")


def nearest(wanted: str, names: Iterable[str]) -> str:
    options = [name for name in dict.fromkeys(names) if name]
    return ", ".join(difflib.get_close_matches(wanted, options, 3, cutoff=0.0))


class Catalog:
    """A program's ops and modules, as rules see them."""

    def __init__(self, program: Program) -> None:
        self.classes: Mapping[str, str] = program.module_classes
        self.methods = {
            node: name for name, method in program.methods.items() for node in method.body.walk() if node.name
        }
        self.named = {node.name: node for node in self.methods}

    def select(self, rule: Rule) -> list[Node]:
        # A recipe may name thousands of ops, one in each rule.
        nodes = self.methods if rule.name is None else filter(None, [self.named.get(rule.name)])
        op = isinstance(rule.op, str) and _canonical(rule.op)
        return [
            node
            for node in nodes
            if rule.method in (None, self.methods[node])
            and (op is False or op in _op_names(node))
            and covers(rule, node.path, self.classes)
        ]

    def why_unmatched(self, rule: Rule) -> str | None:
        """The error for a rule that selects no op. None if it names a module whose ops were folded away."""
        if not {"op", "method", "name"} & set(rule.selectors):
            if any(covers(rule, path, self.classes) for path in self.classes):
                return None
        known = {
            "path": list(self.classes),
            "regex": list(self.classes),
            "module_type": [name.rpartition(".")[2] for name in self.classes.values()],
            "op": [name for node in self.methods for name in _op_names(node)],
            "method": list(self.methods.values()),
            "name": list(self.named),
        }
        for selector, wanted in rule.selectors.items():
            alone = Rule(None, **{selector: wanted})
            if self.select(alone) or (alone.selectors != rule.selectors and not self.why_unmatched(alone)):
                continue
            if selector in ("path", "regex", "module_type") and len(self.classes) == 1:
                return f"{rule} matches nothing. The model has no submodules; a frozen one never has."
            wanted = wanted.rpartition(".")[2] if selector == "module_type" else wanted
            return f"{rule} matches nothing. The nearest names are: {nearest(wanted, known[selector])}."
        return f"{rule} matches nothing: no op meets all its selectors at once."


def covers(rule: Rule, path: str, classes: Mapping[str, str]) -> bool:
    """Whether the module at ``path``, or one around it, meets the rule's selectors for modules."""
    enclosing = list(_enclosing(path))
    glob, regex, type_ = rule.path, rule.regex, rule.module_type
    return (
        (glob is None or any(p == glob or fnmatch.fnmatchcase(p, glob) for p in enclosing))
        and (regex is None or any(re.fullmatch(regex, p) for p in enclosing))
        and (type_ is None or any(is_named(classes.get(p, ""), str(type_)) for p in enclosing))
    )


def _enclosing(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition(".")[0]
    yield ""


def _canonical(op: str) -> str:
    op = kinds.functional(op.rpartition("::")[2])
    return _CANONICAL_OPS.get(op, op)


def _op_names(node: Node) -> list[str]:
    op_def = table.lookup(node)
    return [_canonical(node.kind), *([op_def.name] if op_def else [])]
