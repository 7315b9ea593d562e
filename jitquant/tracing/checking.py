"""Compares a trace with its module, on the examples and on variations of one."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import nn

from ..passes import Program
from ..passes.errors import CalibrationError, ModelError, last_line
from ..passes.ir import Builder
from ..passes.program.structures import tuple_of
from ..runtime.calls import describe, inference
from ..runtime.sameness import difference
from . import interface
from .entry_points import Arguments, EntryPoint, eval_copy
from .recording import Recording, copies_of, record, repeatable, run_eagerly, tensors_of, with_tensors
from .sources import Sources, depends_on_weights, sources_of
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
class ReadStats:
    """What the checks showed about one read. ``sizes`` has, for each input, the sizes in its ``sources``.

    ``values`` are the scalars that it read. ``may_validate`` says that the function with the read raised on
    some variation of the input.
    """

    sources: Sources
    depends_on_weights: bool
    sizes: list[tuple[int, ...]] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    took_both_branches: bool = False
    may_validate: bool = False

    @property
    def may_vary(self) -> bool:
        return self.sources.has_data or len(set(self.sizes)) > 1


def check(module: nn.Module, entry: EntryPoint, recording: Recording, program: Program) -> list[ReadStats]:
    """Raise unless the recording's ``program`` matches the module. Return the statistics of each read."""
    count = len(tensors_of(recording.result))
    traced, all_stats = _instrumented(program, count)
    raisers: set[CodeType | None] = set()
    for arguments, expected in _accepted(eval_copy(module), entry, recording.example, raisers):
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
        for read, stats, seen, own in zip(recording.reads, all_stats, results[count:], sizes, strict=True):
            stats.took_both_branches |= read.is_branch and bool(seen) != read.value
            stats.sizes.append(own)
            stats.values += seen.flatten().tolist() if seen.numel() == 1 else []
    for read, stats in zip(recording.reads, all_stats, strict=True):
        stats.may_validate = read.code in raisers
    return all_stats


def _instrumented(program: Program, count: int) -> tuple[torch.jit.ScriptModule, list[ReadStats]]:
    """A module that also returns the sizes that each read depends on, and empty statistics for each."""
    program = program.copy()
    body = program.methods["forward"].body
    build = Builder(body.end)
    reads = interface.flat_results(program)[count:]
    all_stats = [ReadStats(sources_of(value), depends_on_weights(value)) for value in reads]
    sizes = tuple_of(build, [tuple_of(build, s.sources.sizes) for s in all_stats])
    interface.set_result(program, tuple_of(build, [body.results[0], sizes]))
    return program.to_module(share_weights=True), all_stats


def _accepted(
    clone: nn.Module, entry: EntryPoint, example: Arguments, raisers: set[CodeType | None]
) -> Iterator[tuple[Arguments, Any]]:
    """The examples, then the variations that the module takes, each with the module's result.

    The functions that raise on the other variations are added to ``raisers``.
    """

    def taken(candidates: Iterable[Arguments]) -> list[tuple[Arguments, Any]]:
        results = []
        for arguments in candidates:
            try:
                results.append((arguments, run_eagerly(clone, entry, arguments)))
            except Exception as error:
                raisers.add(raiser_of(error))
        return results

    for arguments in entry.examples:
        yield arguments, eager_result(clone, entry, arguments)
    for arguments, fallbacks in variations(example):
        yield from taken([arguments]) or taken(fallbacks)


def eager_result(clone: nn.Module, entry: EntryPoint, arguments: Arguments) -> Any:
    try:
        return run_eagerly(clone, entry, arguments)
    except Exception as error:
        raise CalibrationError(
            f"The model raised on a sample ({describe(arguments)}): {last_line(error)}\n"
            "Samples must be inputs that the float model accepts."
        ) from error


def _cause(module: nn.Module, entry: EntryPoint, recording: Recording, arguments: Arguments) -> str:
    """Name the reads whose values differ on these arguments, up to the branch where the runs diverge."""
    try:
        others = record(module, entry, arguments).reads
    except Exception:
        others = []
    suspects = []
    for read, other in zip(recording.reads, others, strict=False):
        if read.location != other.location:
            break
        if read.traced.shape != other.traced.shape or not torch.equal(read.traced, other.traced):
            suspects.append(f"{'a branch' if read.is_branch else 'a size or a number'} at {read.location}")
    if not suspects:
        return (
            "Python looked at no value that changed. The module may keep state between calls, read a "
            "tensor's .data, or test a rank or a type."
        )
    return f"It has baked in {', or '.join(list(dict.fromkeys(suspects))[:3])}."
