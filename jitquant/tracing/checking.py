"""Holds a trace against its module, and decides which of its branches to check at run time."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..passes import Program
from ..passes.errors import CalibrationError, ModelError
from ..passes.ir import Builder, Constant, Value
from ..passes.measure.noise import Noise
from ..runtime.calls import describe, inference, last_line
from ..runtime.closeness import leaves
from . import interface
from .entry import Arguments, Entry, twin_of
from .recording import Recording, copies_of, record, repeatable, run_eagerly, tensors_of, with_tensors
from .variations import variations

# A module may take other steps while it is traced, which round otherwise.
_SAME_SQNR = 60.0
_SAME_SQNR_IN_16_BITS = 25.0
_COMPARISONS = frozenset(f"aten::{name}" for name in ("eq", "ne", "lt", "le", "gt", "ge"))
_REMEDY = (
    "Write that part so that it traces or scripts. If your inputs never differ in this way, trace the "
    "model with torch.jit.trace(model, example) and pass the result."
)


class Mismatch(ModelError):
    """The trace is wrong on these arguments."""

    def __init__(self, message: str, arguments: Arguments) -> None:
        super().__init__(message)
        self.arguments = arguments


@dataclass
class _History:
    """What the checks showed of one peek. ``operands`` are those of the comparison that it looked at."""

    has_changed: bool = False
    operands: list[tuple[float, ...]] = field(default_factory=list)


def check(module: nn.Module, entry: Entry, recording: Recording, program: Program) -> list[int]:
    """The numbers of the peeks that need a guard. ``program`` is the recording's."""
    histories = _run_checks(module, entry, recording, program)
    seen = interface.flat_results(program)[len(tensors_of(recording.result)) :]
    needs_guard: dict[str, bool] = {}
    guards: dict[Any, int] = {}
    for number, (peek, history) in enumerate(zip(recording.peeks, histories, strict=True)):
        # A branch that went both ways and gave the right results is harmless.
        if not peek.is_branch or history.has_changed or not _may_vary(seen[number], history):
            continue
        if peek.site not in needs_guard:
            needs_guard[peek.site] = _needs_guard(module, entry, recording, number)
        if needs_guard[peek.site]:
            # Each layer of a stack asks the same question.
            guards.setdefault((peek.site, *history.operands) if history.operands else number, number)
    return list(guards.values())


def _may_vary(seen: Value, history: _History) -> bool:
    return not isinstance(interface.uncopied(seen), Constant) and len(set(history.operands)) != 1


def _needs_guard(module: nn.Module, entry: Entry, recording: Recording, number: int) -> bool:
    """Learn what lies the other way, by sending the example there."""
    try:
        other = record(module, entry, recording.example, flipped=number)
    except (AssertionError, ValueError):
        # The branch only validates the input.
        return False
    except Exception:
        return True
    if entry.may_guard or not _difference(recording.result, other.result):
        return True
    raise ModelError(
        f"The trace of this {type(module).__name__} has baked in a branch: {recording.peeks[number].site} "
        f"depends on the input, and the other way gives other results. {_REMEDY}"
    )


def _run_checks(module: nn.Module, entry: Entry, recording: Recording, program: Program) -> list[_History]:
    count, peeks = len(tensors_of(recording.result)), recording.peeks
    traced = _showing_operands(program, count)
    histories = [_History() for _ in peeks]
    for arguments, expected in _accepted(twin_of(module), entry, recording.example):
        try:
            with repeatable(), inference():
                results, operands = traced(*copies_of(arguments))
            fault = _difference(expected, with_tensors(recording.result, iter(results)))
        except (RuntimeError, IndexError, torch.jit.Error) as error:
            fault = f"it raises where the module does not ({last_line(error).rstrip('.')})"
        if fault:
            raise Mismatch(
                f"The trace of this {type(module).__name__} is wrong on other input than it was made from. "
                f"Made from ({describe(recording.example)}) and given ({describe(arguments)}), {fault}. "
                f"{_cause(module, entry, recording, arguments)} {_REMEDY}",
                arguments,
            )
        for peek, history, seen, compared in zip(peeks, histories, results[count:], operands, strict=True):
            history.has_changed |= peek.is_branch and bool(seen) != bool(peek.seen)
            if peek.is_branch and compared:
                history.operands.append(tuple(map(float, compared)))
    return histories


def _showing_operands(program: Program, count: int) -> torch.jit.ScriptModule:
    """A module that gives the program's results, and for each peek the tensors that were compared for it."""
    program = program.copy()
    body = program.methods["forward"].body
    build, operands = Builder(body.end), []
    for seen in interface.flat_results(program)[count:]:
        node = interface.uncopied(seen).made_by(*_COMPARISONS)
        operands.append(interface.tuple_of(build, [x for x in node.inputs if x.is_tensor] if node else []))
    interface.set_result(
        program, interface.tuple_of(build, [body.results[0], interface.tuple_of(build, operands)])
    )
    return program.to_module(share_weights=True)


def _accepted(twin: nn.Module, entry: Entry, example: Arguments) -> Iterator[tuple[Arguments, Any]]:
    """The examples, then the variations that the module takes, each with the module's result."""
    for arguments in entry.examples:
        yield arguments, expect(twin, entry, arguments)
    for variation in variations(example):
        if taken := _taken(twin, entry, [variation.arguments]):
            yield from taken
        else:
            yield from _taken(twin, entry, variation.fallbacks)


def _taken(twin: nn.Module, entry: Entry, candidates: Iterable[Arguments]) -> list[tuple[Arguments, Any]]:
    taken = []
    for arguments in candidates:
        with contextlib.suppress(Exception):
            taken.append((arguments, run_eagerly(twin, entry, arguments)))
    return taken


def expect(twin: nn.Module, entry: Entry, arguments: Arguments) -> Any:
    try:
        return run_eagerly(twin, entry, arguments)
    except Exception as error:
        raise CalibrationError(
            f"The model raised on a sample ({describe(arguments)}): {last_line(error)}\n"
            "Samples must be inputs that the float model accepts."
        ) from error


def _difference(expected: Any, actual: Any) -> str | None:
    wanted, given = leaves("output", expected), leaves("output", actual)
    if wanted.keys() != given.keys():
        return f"it gives {len(given)} tensor(s) where the module gives {len(wanted)}"
    for name, want in wanted.items():
        got = given[name]
        if (want.shape, want.dtype) != (got.shape, got.dtype):
            return f"its {name} is {describe(got)} where the module's is {describe(want)}"
        if not _is_same(want, got):
            return f"its {name} has other values than the module's"
    return None


def _is_same(want: Tensor, got: Tensor) -> bool:
    if not want.is_floating_point():
        return torch.equal(want, got)
    return Noise.between(want, got).sqnr >= (_SAME_SQNR if want.itemsize > 2 else _SAME_SQNR_IN_16_BITS)


def _cause(module: nn.Module, entry: Entry, recording: Recording, arguments: Arguments) -> str:
    """The peeks that see something else on these arguments, up to the branch at which the two runs part."""
    try:
        others = record(module, entry, arguments).peeks
    except Exception:
        others = []
    suspects = []
    for peek, other in zip(recording.peeks, others, strict=False):
        if peek.site != other.site:
            break
        if peek.seen.shape != other.seen.shape or not torch.equal(peek.seen, other.seen):
            suspects.append(f"{'a branch' if peek.is_branch else 'a size or a number'} at {peek.site}")
    if not suspects:
        return "Python never looked at a tensor that changed, so the module may keep state between calls."
    return f"It has baked in {', or '.join(_first_few(suspects))}."


def _first_few(items: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(items))[:3]
