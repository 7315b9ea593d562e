"""Runs named passes in order, checking the IR after each."""

import difflib
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ..bridge import scratch_weights
from ..errors import ConfigError, JitquantError, PassError
from ..log import timed
from ..notices import quiet
from .flatten import flatten
from .program import Program
from .stages import Stage, missing_passes, passed_stage

Subject = Program | torch.jit.ScriptModule
Dump = Callable[[str, str], None]
Rewrite = Callable[[Program], bool]


@dataclass(frozen=True)
class Pass:
    """A named rewrite that says whether it changed anything.

    It takes a Program at the stage that it ``needs``, or, if it is ``native``, a ScriptModule that
    has not run yet.
    """

    name: str
    apply: Callable[[Any], bool]
    native: bool = False
    needs: Stage | None = None

    @property
    def summary(self) -> str:
        return (self.apply.__doc__ or "").strip().partition("\n")[0]


class Compound:
    """A rewrite that is a sequence of others. It decorates the function that lists them for a program.

    Each part runs as a pass of its function's name: it is verified, dumped and followed like any other.
    """

    def __init__(self, parts: Callable[[Program], Iterable[Rewrite]]) -> None:
        self.parts = parts
        self.__name__, self.__doc__ = parts.__name__, parts.__doc__

    def __call__(self, program: Program, dump: Dump | None = None) -> bool:
        return run(program, map(as_pass, self.parts(program)), dump)


PASSES: dict[str, Pass] = {}
# Each pass that a user added to the pipeline, and the one that it follows.
_PREDECESSORS: dict[str, str] = {}


def as_pass(rewrite: Rewrite) -> Pass:
    """A pass with the name of a function, or of the one behind a ``functools.partial``."""
    function = getattr(rewrite, "func", rewrite)
    return Pass(getattr(function, "__name__", type(function).__name__), rewrite)


def register_pass(
    apply: Callable[[Any], bool],
    name: str | None = None,
    native: bool = False,
    after: str | None = None,
    needs: Stage | None = None,
) -> Pass:
    """Make a function runnable by name, which by default is its own."""
    new = Pass(name or apply.__name__, apply, native, needs)
    PASSES[new.name] = new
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
    """Edit ``program`` with passes written in Python.

    ``dump`` gets each pass's name and the IR after it. The parts of a compound pass come before it.
    """
    steps = _resolve(passes)
    if native := [step.name for step in steps if step.native]:
        raise ConfigError(f"{native[0]} works on a compiled module; use run_on_module for it.")
    changes = [_apply(step, program, dump) for step in steps]
    return any(changes)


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


def build(program: Program, passes: Iterable[str | Pass]) -> torch.jit.ScriptModule:
    """Run the passes on a copy of the program, and build a module that shares the program's weights."""
    clone = program.copy()
    run(clone, passes)
    return clone.to_module(share_weights=True)


def _resolve(passes: Iterable[str | Pass]) -> list[Pass]:
    steps = []
    for step in passes:
        found = step if isinstance(step, Pass) else find_pass(step)
        steps.append(found)
        steps += _resolve([name for name, before in _PREDECESSORS.items() if before == found.name])
    return steps


def _apply(step: Pass, subject: Subject, dump: Dump | None) -> bool:
    if isinstance(subject, Program) and step.name in subject.settings.skipped:
        return False
    too_late = _check_order(step, subject)
    try:
        with timed(f"pass {step.name}", logging.DEBUG), quiet(), torch.no_grad():
            if isinstance(step.apply, Compound) and isinstance(subject, Program):
                changed = step.apply(subject, dump)
            else:
                changed = _apply_and_verify(step, subject)
    except PassError as error:
        if too_late:
            raise too_late from error
        raise
    except (JitquantError, Warning):
        raise
    except Exception as error:
        raise too_late or PassError(
            f"The pass {step.name} failed: {type(error).__name__}: {error}"
        ) from error
    scratch_weights.page_out()
    if dump is not None:
        dump(step.name, str(subject if isinstance(subject, Program) else flatten(subject)))
    return changed


def _apply_and_verify(step: Pass, subject: Subject) -> bool:
    changed = step.apply(subject)
    if changed and isinstance(subject, Program):
        # Until requests are made, rules may yet select by name the ops that a user's pass has added.
        if step.name in _PREDECESSORS and not subject.requests:
            subject.name_nodes()
        subject.verify()
    return changed


def _check_order(step: Pass, subject: Subject) -> ConfigError | None:
    """Raise if the pass cannot run yet. If it comes late, give the error to raise should it fail."""
    if step.needs is None or not isinstance(subject, Program):
        return None
    message = f"The pass {step.name} is out of order: it needs a program that {step.needs.value}."
    if remedy := missing_passes(subject, step.needs):
        raise ConfigError(f"{message} {remedy}")
    cause = passed_stage(subject, step.needs)
    return ConfigError(f"{message} {cause}") if cause else None
