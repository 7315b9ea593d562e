"""Runs named passes in order, checking the IR after each."""

import difflib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import ConfigError, JitquantError, PassError
from ..notices import quiet
from .flatten import flatten
from .program import Program


@dataclass(frozen=True)
class Pass:
    """A named rewrite that says whether it changed anything.

    It takes a Program, or, if it is ``native``, a ScriptModule that has not run yet.
    """

    name: str
    apply: Callable[[Any], bool]
    native: bool = False

    @property
    def summary(self) -> str:
        return (self.apply.__doc__ or "").strip().partition("\n")[0]


PASSES: dict[str, Pass] = {}
# Each pass that a user added to the pipeline, and the one that it follows.
_PREDECESSORS: dict[str, str] = {}

Subject = Program | torch.jit.ScriptModule
Dump = Callable[[str, str], None]


def register_pass(
    apply: Callable[[Any], bool], name: str | None = None, native: bool = False, after: str | None = None
) -> Pass:
    """Make a function runnable by name, which by default is its own."""
    new = PASSES[name or apply.__name__] = Pass(name or apply.__name__, apply, native)
    _PREDECESSORS.pop(new.name, None)
    if after is not None:
        _PREDECESSORS[new.name] = after
    return new


def find_pass(name: str) -> Pass:
    if name not in PASSES:
        nearest = difflib.get_close_matches(name, PASSES, 3) or list(PASSES)
        raise ConfigError(f"There is no pass {name!r}. Did you mean: {', '.join(nearest)}?")
    return PASSES[name]


def run(program: Program, passes: Iterable[str | Pass], dump: Dump | None = None) -> bool:
    """Edit ``program`` with passes written in Python. ``dump`` gets each pass's name and the IR after it."""
    steps = _resolve(passes)
    if native := [step.name for step in steps if step.native]:
        raise ConfigError(f"{native[0]} works on a compiled module; use run_on_module for it.")
    return any([_apply(step, program, dump) for step in steps])


def run_on_module(
    subject: Subject, passes: Iterable[str | Pass], dump: Dump | None = None
) -> torch.jit.ScriptModule:
    """A new module with any passes applied. A module that is given is left as it is."""
    steps = _resolve(passes)
    current: Subject = subject if isinstance(subject, Program) else flatten(subject)
    for step in steps:
        if step.native and isinstance(current, Program):
            current = current.to_module()
        elif not step.native and not isinstance(current, Program):
            current = flatten(current)
        _apply(step, current, dump)
    return current.to_module() if isinstance(current, Program) else current


def _resolve(passes: Iterable[str | Pass]) -> list[Pass]:
    steps = []
    for step in passes:
        steps.append(found := step if isinstance(step, Pass) else find_pass(step))
        steps += _resolve([name for name, before in _PREDECESSORS.items() if before == found.name])
    return steps


def _apply(step: Pass, subject: Subject, dump: Dump | None) -> bool:
    if isinstance(subject, Program) and step.name in subject.options.skipped:
        return False
    try:
        with quiet(), torch.no_grad():
            changed = step.apply(subject)
        if changed and isinstance(subject, Program):
            if step.name in _PREDECESSORS and not subject.requests:
                subject.name_nodes()
            subject.verify()
    except (JitquantError, Warning):
        raise
    except Exception as error:
        raise PassError(f"The pass {step.name} failed: {type(error).__name__}: {error}") from error
    if dump is not None:
        dump(step.name, str(subject if isinstance(subject, Program) else flatten(subject)))
    return changed
