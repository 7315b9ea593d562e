"""Holds a trace against its module, on the examples and on variations of one."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from ..metrics import thresholds
from ..metrics.outputs import leaves
from ..passes import Program
from ..passes.errors import CalibrationError, ModelError, last_line
from ..passes.ir import Builder
from ..passes.measure.noise import Noise
from ..runtime.calls import describe, inference
from . import interface
from .entry_points import Arguments, EntryPoint, twin_of
from .recording import Recording, copies_of, record, repeatable, run_eagerly, tensors_of, with_tensors
from .sources import Sources, follows_weights, sources_of
from .value_reads import raiser_of
from .variations import variations

REMEDY = (
    "Write that part so that it traces or scripts. If your inputs never differ in this way, trace the "
    "model with jitquant.trace(model, example) and pass the result."
)


class Mismatch(ModelError):
    """The trace is wrong on these arguments."""

    def __init__(self, message: str, arguments: Arguments) -> None:
        super().__init__(message)
        self.arguments = arguments


@dataclass
class History:
    """What the checks showed of one peek. ``sizes`` has, for each check, those among its ``sources``.

    ``answers`` are the numbers that it saw. ``may_validate`` says that the function which peeks raised on
    some variation of the input.
    """

    sources: Sources
    follows_weights: bool
    sizes: list[tuple[int, ...]] = field(default_factory=list)
    answers: list[float] = field(default_factory=list)
    went_both_ways: bool = False
    may_validate: bool = False

    @property
    def may_vary(self) -> bool:
        return self.sources.has_data or len(set(self.sizes)) > 1


def check(module: nn.Module, entry: EntryPoint, recording: Recording, program: Program) -> list[History]:
    """Raise unless the recording's ``program`` does as the module does. Give each peek's history."""
    count = len(tensors_of(recording.result))
    traced, histories = _showing_sizes(program, count)
    refusers: set[CodeType | None] = set()
    for arguments, expected in _accepted(twin_of(module), entry, recording.example, refusers):
        try:
            with repeatable(), inference():
                results, sizes = traced(*copies_of(arguments))
            fault = difference(expected, with_tensors(recording.result, iter(results)))
        except (RuntimeError, IndexError, torch.jit.Error) as error:
            fault = f"it raises where the module does not ({last_line(error).rstrip('.')})"
        if fault:
            raise Mismatch(
                f"The trace of this {type(module).__name__} is wrong. Made from "
                f"({describe(recording.example)}) and given another input ({describe(arguments)}), {fault}. "
                f"{_cause(module, entry, recording, arguments)} {REMEDY}",
                arguments,
            )
        for peek, history, seen, own in zip(recording.peeks, histories, results[count:], sizes, strict=True):
            history.went_both_ways |= peek.is_branch and bool(seen) != peek.answer
            history.sizes.append(own)
            history.answers += seen.flatten().tolist() if seen.numel() == 1 else []
    for peek, history in zip(recording.peeks, histories, strict=True):
        history.may_validate = peek.code in refusers
    return histories


def _showing_sizes(program: Program, count: int) -> tuple[torch.jit.ScriptModule, list[History]]:
    """A module that gives the program's results and the sizes that each peek rests on; blank histories."""
    program = program.copy()
    body = program.methods["forward"].body
    build = Builder(body.end)
    histories = [
        History(sources_of(seen), follows_weights(seen)) for seen in interface.flat_results(program)[count:]
    ]
    sizes = interface.tuple_of(build, [interface.tuple_of(build, h.sources.sizes) for h in histories])
    interface.set_result(program, interface.tuple_of(build, [body.results[0], sizes]))
    return program.to_module(share_weights=True), histories


def _accepted(
    twin: nn.Module, entry: EntryPoint, example: Arguments, refusers: set[CodeType | None]
) -> Iterator[tuple[Arguments, Any]]:
    """The examples, then the variations that the module takes, each with the module's result.

    ``refusers`` is given the functions that raise on the other variations.
    """

    def taken(candidates: Iterable[Arguments]) -> list[tuple[Arguments, Any]]:
        results = []
        for arguments in candidates:
            try:
                results.append((arguments, run_eagerly(twin, entry, arguments)))
            except Exception as error:
                refusers.add(raiser_of(error))
        return results

    for arguments in entry.examples:
        yield arguments, expect(twin, entry, arguments)
    for variation in variations(example):
        yield from taken([variation.arguments]) or taken(variation.fallbacks)


def expect(twin: nn.Module, entry: EntryPoint, arguments: Arguments) -> Any:
    try:
        return run_eagerly(twin, entry, arguments)
    except Exception as error:
        raise CalibrationError(
            f"The model raised on a sample ({describe(arguments)}): {last_line(error)}\n"
            "Samples must be inputs that the float model accepts."
        ) from error


def difference(expected: Any, actual: Any) -> str | None:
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
    return Noise.between(want, got).sqnr >= (
        thresholds.SAME_OPS if want.itemsize > 2 else thresholds.SAME_OPS_IN_16_BITS
    )


def _cause(module: nn.Module, entry: EntryPoint, recording: Recording, arguments: Arguments) -> str:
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
        return (
            "Python looked at no value that changed. The module may keep state between calls, read a "
            "tensor's .data, or test a rank or a type."
        )
    return f"It has baked in {', or '.join(_first_few(suspects))}."


def _first_few(items: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(items))[:3]
