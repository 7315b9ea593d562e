"""Runs the tracer on one example, and records its data-dependent reads."""

import contextlib
import sys
import threading
import warnings
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor, nn
from torch.autograd.function import Function, FunctionCtx
from torch.utils._pytree import tree_leaves, tree_map_only

from ..passes import torchscript
from ..passes.notices import quiet
from ..passes.program.structures import as_result
from .entry_points import Arguments, EntryPoint, eval_copy
from .value_reads import ReadRecorder, ValueRead

_Data = TypeVar("_Data")


@dataclass(frozen=True)
class Recording:
    """``traced`` takes the example's tensors. It returns the ``result``'s, then the value of each read."""

    traced: torch.jit.ScriptModule
    example: Arguments
    result: Any
    reads: list[ValueRead]
    ops: list[Hashable]
    left_out: list[str]


def tensors_of(data: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(data) if isinstance(leaf, Tensor)]


def with_tensors(data: _Data, tensors: Iterator[Tensor]) -> _Data:
    replaced: _Data = tree_map_only(Tensor, lambda _: next(tensors), data)
    return replaced


def copies_of(arguments: Arguments) -> list[Tensor]:
    """Clones, as a model may mutate its arguments, and the tracer merges a tensor that is passed twice."""
    return [tensor.detach().clone() for tensor in tensors_of(arguments)]


@contextlib.contextmanager
def repeatable() -> Iterator[None]:
    """Two runs in this context draw the same random numbers. The caller's generator is not affected."""
    with torch.random.fork_rng(devices=[]), torch.no_grad(), quiet():
        torch.default_generator.manual_seed(0)
        yield


def run_eagerly(clone: nn.Module, entry: EntryPoint, arguments: Arguments) -> Any:
    # Any TorchFunctionMode keeps torch's attention layers off their fast paths, as the tracer does.
    with repeatable(), ReadRecorder():
        return as_result(entry.function(clone, with_tensors(arguments, iter(copies_of(arguments)))), [])


@contextlib.contextmanager
def _custom_functions_inlined() -> Iterator[None]:
    """Trace the forward of an ``autograd.Function``, which would otherwise stay a call into Python."""
    original: Any = vars(Function)["apply"]
    thread = threading.get_ident()

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return original.__func__(cls, *args, **kwargs)
        if cls.setup_context is not Function.setup_context:
            return cls.forward(*args, **kwargs)
        context: Any = FunctionCtx()
        context.needs_input_grad = (False,) * len(args)
        return cls.forward(context, *args, **kwargs)

    with mock.patch.object(Function, "apply", classmethod(apply)):
        yield


class _TracedInt(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, int)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        is_traced = torch.jit.is_tracing() and len(args) == 1 and isinstance(args[0], Tensor)
        return args[0].long().reshape(()) if is_traced else int(*args, **kwargs)


@contextlib.contextmanager
def _ints_traced(module: nn.Module) -> Iterator[None]:
    """Shadow ``int`` in the module's source files. Python lets ``__int__`` give only a plain number."""
    names = {type(part).__module__ for part in module.modules()}
    with contextlib.ExitStack() as patches:
        for name in names & sys.modules.keys():
            if name.partition(".")[0] != "torch" and vars(sys.modules[name]).get("int", int) is int:
                shadow = _TracedInt("int", (int,), {})
                patches.enter_context(mock.patch.object(sys.modules[name], "int", shadow, create=True))
        yield


def record(
    module: nn.Module, entry: EntryPoint, example: Arguments, recorder: ReadRecorder | None = None
) -> Recording:
    clone, recorder = eval_copy(module), recorder or ReadRecorder()
    results: list[Any] = []
    left_out: list[str] = []

    def forward(_: nn.Module, *tensors: Tensor) -> tuple[Tensor, ...]:
        ints = _ints_traced(clone) if entry.traces_ints else contextlib.nullcontext()
        with recorder, _custom_functions_inlined(), ints:
            results.append(as_result(entry.function(clone, with_tensors(example, iter(tensors))), left_out))
        return (*tensors_of(results[0]), *(read.traced for read in recorder.reads))

    # The stand-in has the module's name and children, so that ops keep the paths and classes that rules name.
    members = {"forward": forward, "__module__": module.__module__}
    stand_in = type(type(module).__name__, (nn.Module,), members)()
    for part in ("_modules", "_parameters", "_buffers"):
        vars(stand_in)[part] = vars(clone)[part]
    with repeatable():
        # Our checks cover the tracer's warnings. The tracer also reads every attribute, deprecated or not.
        for category in (torch.jit.TracerWarning, FutureWarning, DeprecationWarning):
            warnings.simplefilter("ignore", category)
        traced = torchscript.trace(
            stand_in.eval(), tuple(copies_of(example)), check_trace=False, strict=False
        )
    return Recording(traced, example, results[0], recorder.reads, recorder.ops, left_out)
