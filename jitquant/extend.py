"""Adds ops, kernels, fusions, passes and targets from outside. See docs/internals/extending.md.

Registrations last for the process. Registering a name of your own again replaces it.
"""

from collections.abc import Callable, Sequence
from typing import Any

from .passes import PASSES, Program, pipelines
from .passes.backend.costs import Costs
from .passes.backend.fusions import FusedBlock, then
from .passes.backend.library import Library
from .passes.backend.match import Match
from .passes.backend.target import Emitter, Kernel, Target, Trap
from .passes.errors import ConfigError
from .passes.ir import Builder, namespaces, patterns, signatures
from .passes.ops import composite_table, table
from .passes.ops.composite import Composite
from .passes.ops.definition import Op, Worth, shared
from .passes.ops.traits import Trait
from .passes.program import runner
from .passes.quant.formats import WeightFormat
from .passes.quant.precision import Scheme
from .passes.quant.qparams import QParams
from .passes.targets import registry

__all__ = [
    "Builder",
    "Costs",
    "FusedBlock",
    "Kernel",
    "Library",
    "Match",
    "Op",
    "Program",
    "QParams",
    "Scheme",
    "Target",
    "Trait",
    "Trap",
    "WeightFormat",
    "Worth",
    "find_entry",
    "find_target",
    "patterns",
    "register_composite",
    "register_fusion",
    "register_kernel",
    "register_op",
    "register_pass",
    "register_target",
    "shared",
    "then",
]

_OWN_PASSES, _OWN_TARGETS = frozenset(PASSES) - set(pipelines.PARTS), frozenset(registry.names())
_OWN_COMPOSITES = frozenset(composite.name for composite in composite_table.registered())
_ARGUMENTS_OF_TRAITS = {Trait.LAYER: ("weight", "bias"), Trait.WEIGHTED: ("weight",)}


def register_op(entry: Op) -> None:
    """Add an op definition to the op table. The reference target can run it at once."""
    if isinstance(entry.kinds, str) or not entry.kinds:
        raise ConfigError('An Op\'s kinds are a set of op names, such as {"aten::softplus"}.')
    if not isinstance(entry.traits, Trait):
        raise ConfigError("An Op's traits are joined by |, as in Trait.ACTIVATION | Trait.CURVE.")
    for kind in entry.kinds:
        found = [each for overload in entry.overloads if (each := signatures.find(f"{kind}.{overload}"))]
        if not found:
            raise ConfigError(f"Torch has no op {kind} with an overload among {entry.overloads}.")
        for trait, names in _ARGUMENTS_OF_TRAITS.items():
            if entry.has(trait) and any(name not in each.positions for each in found for name in names):
                raise ConfigError(f"{kind} needs arguments named {' and '.join(names)} to have {trait}.")
    table.register(entry)


def register_composite(
    body: Callable[..., Any], *spellings: patterns.Pattern, further_results: Sequence[str] = ()
) -> None:
    """Make a typed function a composite op of its own name, which a target with a kernel for it fuses."""
    composite = Composite(body, spellings, further_results)
    if composite.name in _OWN_COMPOSITES or table.named(composite.name).schemes:
        raise ConfigError(f"There is an op {composite.name!r} already. Give the function another name.")
    if problem := composite.problem():
        raise ConfigError(f"{composite.name} cannot be a composite op: {problem}.")
    composite_table.register(composite)


def register_kernel(target: str, entry: str, kernel: Kernel, scheme: Scheme = Scheme.STATIC) -> None:
    """Have a target run an op of the op table with ``kernel``, or, in float, a composite op."""
    if entry not in [composite.name for composite in composite_table.registered()]:
        _check_op_names([entry])
    elif scheme is not Scheme.FLOAT:
        raise ConfigError(f"{entry} is a composite op, whose kernel is for scheme=Scheme.FLOAT.")
    registry.amend(_target_with_kernels(target).name, (entry, scheme), lambda old: kernel)


def register_fusion(target: str, pattern: Sequence[str], emit: Emitter, traps: Sequence[Trap] = ()) -> None:
    """Have a target run a chain of ops as one static kernel, unless one of ``traps`` applies."""
    if isinstance(pattern, str) or len(pattern) < 2:
        raise ConfigError(f'A pattern names two ops or more, such as ("linear", "sigmoid"); got {pattern!r}.')
    _check_op_names(pattern)
    found, key = _target_with_kernels(target), (pattern[0], Scheme.STATIC)
    if key not in found.kernels:
        raise ConfigError(f"The {found.name} target has no static kernel for {pattern[0]} to fuse onto.")
    if any(entry.name == pattern[0] and entry.derive for entry in table.op_defs()):
        raise ConfigError(f"A pattern must start with an op whose result is observed, unlike {pattern[0]}.")
    registry.amend(found.name, key, lambda old: old.with_fusion(tuple(pattern[1:]), emit, traps))


def register_pass(apply: Callable[[Program], bool], after: str | None = None) -> None:
    """Make a function a pass of its own name, which runs whenever the pass ``after`` has run."""
    name = apply.__name__
    if name in _OWN_PASSES or name == after:
        raise ConfigError(f"There is a pass {name!r} already. Give the function another name.")
    if after is not None and runner.find_pass(after).native:
        raise ConfigError(f"{after} works on the finished module, so no pass can follow it.")
    runner.register_pass(apply, after=after)


def register_target(target: Target) -> None:
    """Make ``quantize(target=target.name)`` use this target."""
    if target.name in _OWN_TARGETS:
        raise ConfigError(f"There is a target {target.name!r} already. Give yours another name.")
    reserved = {*namespaces.TORCH, namespaces.PLACEHOLDERS, namespaces.COMPOSITES}
    if isinstance(target.namespaces, str) or not all(map(str.isidentifier, target.namespaces)):
        raise ConfigError(f'namespaces is a tuple of names, such as ("mine",); got {target.namespaces!r}.')
    if taken := reserved.intersection(target.namespaces):
        raise ConfigError(f"The namespace {min(taken)} is not a target's to declare. List only your own.")
    registry.register(target)


def find_entry(op: str) -> Op:
    """The definition of an op such as "aten::silu" or "aten::add.Tensor", to base a similar op's on."""
    kind, _, overload = op.partition(".")
    entry = table.find(kind, overload)
    if entry is table.UNKNOWN:
        raise ConfigError(f'The op table has no entry for {op!r}. Name an op in full, such as "aten::silu".')
    return entry


def find_target(name: str) -> Target:
    """A target to build your own on, with ``dataclasses.replace``."""
    return registry.find(name)


def _target_with_kernels(name: str) -> Target:
    target = registry.find(name)
    if not target.lowers:
        raise ConfigError(f"The {name} target has no kernels. It runs every op in float.")
    return target


def _check_op_names(names: Sequence[str]) -> None:
    known = [entry.name for entry in table.op_defs()]
    if unknown := [name for name in names if name not in known]:
        raise ConfigError(f"The op table has no entry {unknown[0]!r}. It has: {', '.join(known)}.")
