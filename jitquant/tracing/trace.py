"""Turns an eager module and samples into a ScriptModule."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.jit import ScriptModule

from ..passes import Program, flatten
from ..passes.errors import ModelError, last_line
from ..passes.notices import notify
from ..passes.simplify.dead_code import remove_dead_code
from ..passes.simplify.freeze import freeze
from ..runtime import models
from ..runtime.devices import ForceCpu, on_cpu
from ..runtime.dynamo import eagerly, uncompiled
from . import checking, interface
from .entry_points import Arguments, EntryPoint, eval_copy
from .examples import entries_for
from .guard_conditions import guards_for
from .recording import record, tensors_of


def compiled(model: models.Model, samples: Any, preserved: Iterable[str] = ()) -> tuple[ScriptModule, Any]:
    """The model, scripted or else traced, and the samples in a form that can still be read."""
    try:
        return models.compiled(model, samples), samples
    except models.NotScriptable:
        if samples is None:
            raise
    assert isinstance(model, nn.Module)
    given, samples = uncompiled(model), _rereadable(samples)
    model = on_cpu(given)
    private = eval_copy(model, shares_parameters=False)
    try:
        with eagerly(), contextlib.nullcontext() if model is given else ForceCpu():
            return trace(private, entries_for(private, samples), preserved), samples
    finally:
        # A changed parameter explains any other failure, so its error takes precedence.
        _check_parameters(model, private)


def _check_parameters(model: nn.Module, private: nn.Module) -> None:
    for (name, before), after in zip(model.named_parameters(), private.parameters(), strict=True):
        if before.shape != after.shape or not torch.allclose(before, after, rtol=0, atol=0, equal_nan=True):
            raise _mutation_error(model, name)


def _mutation_error(module: nn.Module, name: str) -> ModelError:
    return ModelError(f"This {type(module).__name__} changes {name} as it runs, which a trace cannot follow.")


def _rereadable(samples: Any) -> Any:
    if isinstance(samples, Mapping):
        return {method: _rereadable(items) for method, items in samples.items()}
    return list(samples) if isinstance(samples, Iterator) else samples


def trace(
    module: nn.Module, entries: Mapping[str, EntryPoint], preserved: Iterable[str] = ()
) -> ScriptModule:
    """A frozen module with a method for each entry. It shares the weights of ``module``."""
    programs = {name: _checked(module, entry, list(preserved)) for name, entry in entries.items()}
    merged = next(iter(programs.values()))
    merged.methods = {name: program.methods["forward"] for name, program in programs.items()}
    merged.for_host.clear()
    remove_dead_code(merged)
    merged.name_nodes(afresh=True)
    return merged.to_module(share_weights=True)


def _checked(module: nn.Module, entry: EntryPoint, preserved: list[str]) -> Program:
    example = min(entry.examples, key=_example_cost)
    if not tensors_of(checking.eager_result(eval_copy(module), entry, example)):
        raise ModelError(f"This {type(module).__name__} returns no tensor, so there is nothing to trace.")
    try:
        return _from_example(module, entry, example, preserved)
    except ModelError as error:
        retries = []
        if isinstance(error, checking.Mismatch):
            # The example may have taken a shortcut that this input does not, as an all-ones mask does.
            retries.append((entry, error.arguments))
        if entry.is_lenient:
            # The user cannot edit the int out of a line such as `int(height * 2)`.
            retries.append((replace(entry, traces_ints=True), example))
        for retry in retries:
            with contextlib.suppress(ModelError):
                return _from_example(module, *retry, preserved)
        raise ModelError(str(error)) from error.__cause__


def _example_cost(example: Arguments) -> tuple[int, int]:
    """Avoid axes of length 0 or 1, which code often special-cases. Then prefer small examples."""
    tensors = tensors_of(example)
    return sum(size < 2 for x in tensors for size in x.shape), sum(x.numel() for x in tensors)


def _from_example(module: nn.Module, entry: EntryPoint, example: Arguments, preserved: list[str]) -> Program:
    try:
        recording = record(module, entry, example)
    except Exception as error:
        raise ModelError(
            f"This {type(module).__name__} can be neither scripted nor traced: {last_line(error)}"
        ) from error
    program = flatten(recording.traced, preserved)
    freeze(program)
    if state := sorted(program.used_state() - program.preserved):
        raise _mutation_error(module, state[0])
    guards = guards_for(module, entry, recording, checking.check(module, entry, recording, program))
    if recording.left_out:
        notify(f"A trace gives only tensors, so the result leaves out {', '.join(recording.left_out)}.")
    program.methods["forward"] = interface.method_of(program, recording, guards, entry)
    return program
