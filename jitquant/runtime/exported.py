"""Turns a program of ``torch.export`` into a float ScriptModule, and checks the one against the other."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.jit import ScriptModule
from torch.utils._pytree import tree_leaves, tree_map_only

from ..passes import Program
from ..passes.analysis.aliasing import Aliases
from ..passes.bridge import assembler
from ..passes.bridge.devices import CPU, accelerators_in, moved
from ..passes.errors import CalibrationError, ModelError, last_line
from ..passes.ir import types
from ..passes.ir.graph import GET_STATE
from ..passes.notices import quiet
from ..passes.program import manifest
from ..passes.pt2 import read, read_interface
from .calls import calls, describe, inference
from .devices import ForceCpu
from .sameness import difference


def is_exported(model: object) -> bool:
    """Whether this is an ``ExportedProgram``, or the module of one."""
    return isinstance(model, ExportedProgram) or read.is_exported(model)


def module_of(program: ExportedProgram, stored_manifest: str | None = None) -> fx.GraphModule:
    """The program's module. That of a result keeps the manifest that was stored with it, for its plan."""
    try:
        # Torch leaves out the guards if a file on the call stack has "executorch" or "torchao" in its path.
        with quiet(), ThreadPoolExecutor(1) as fresh_stack:
            module: fx.GraphModule = fresh_stack.submit(program.module).result()
    except Exception as error:
        raise ModelError(f"Torch cannot make a module of the exported program: {last_line(error)}") from error
    if stored_manifest is not None:
        setattr(module, manifest.ATTRIBUTE, stored_manifest)
    return module


def compiled(model: Any, samples: Any = None, stored_manifest: str | None = None) -> ScriptModule:
    """The program in TorchScript, on the CPU.

    It is checked on the program's example inputs, or else on random ones, and on the first sample.
    """
    is_program = isinstance(model, ExportedProgram)
    source = module_of(model, stored_manifest) if is_program else model
    program = read.read(source)
    if hasattr(source, manifest.ATTRIBUTE):
        program.state[manifest.ATTRIBUTE] = assembler.Slot(getattr(source, manifest.ATTRIBUTE), types.STR)
        program.for_host.add(manifest.ATTRIBUTE)
    try:
        module = program.to_module(share_weights=True)
    except RuntimeError as error:
        raise ModelError(f"TorchScript cannot hold the exported program: {last_line(error)}") from error
    examples = read_interface.examples_of(source)
    given = tree_leaves(model.example_inputs) if is_program and model.example_inputs else []
    has_values = len(given) == len(examples) and all(type(x) is Tensor for x in given if torch.is_tensor(x))
    trials = [moved(given, CPU) if has_values else _random_inputs(examples)]
    _check(source, program, module, [*trials, *_first_sample(source, module, samples)])
    return module


def _random_inputs(examples: list[Any]) -> list[Any]:
    generator = torch.Generator().manual_seed(0)

    def number(example: Any) -> Any:
        return example.node.hint if isinstance(example, torch.SymInt) else example

    def tensor(example: Tensor) -> Tensor:
        shape = [number(size) or 0 for size in example.shape]
        # Ones are valid as token ids and as a mask alike.
        data = torch.randn(shape, generator=generator) if example.is_floating_point() else torch.ones(shape)
        return data.to(example.dtype)

    return [tensor(x) if isinstance(x, Tensor) else number(x) for x in examples]


def _first_sample(source: Any, module: ScriptModule, samples: Any) -> Iterator[list[Any]]:
    """The graph's inputs, unless reading a sample would use it up. Calibration reports a bad one."""
    if isinstance(samples, Sequence) and not isinstance(samples, str):
        with contextlib.suppress(CalibrationError, StopIteration, LookupError, TypeError):
            arguments = next(calls(module, samples)).positional(module).args
            places = read_interface.nested_arguments(source, range(source._in_spec.num_leaves))
            yield list(_in_order(places, arguments))


def _in_order(places: Any, data: Any) -> Iterator[Any]:
    """The leaves of ``data``, whose dicts may have another order than those of ``places``."""
    if isinstance(places, int):
        yield data
    else:
        for key in places if isinstance(places, dict) else range(len(places)):
            yield from _in_order(places[key], data[key])


class _Runner(fx.Interpreter):
    """Runs an exported module's graph on the CPU, with other tensors in place of its own."""

    def __init__(self, source: fx.GraphModule, tensors: dict[str, Tensor]) -> None:
        super().__init__(source)
        self.tensors, self.extra_traceback = tensors, False
        held = [node.meta.get("val") for node in source.graph.nodes]
        self.device_context: Any = ForceCpu if accelerators_in(held) else contextlib.nullcontext

    def fetch_attr(self, target: str) -> Any:
        return self.tensors[target] if target in self.tensors else super().fetch_attr(target)

    def __call__(self, inputs: list[Any]) -> Any:
        with self.device_context():
            outputs = self.run(*inputs, enable_io_processing=False)
        return read_interface.nested_result(self.module, outputs, [])


def _check(source: fx.GraphModule, program: Program, module: ScriptModule, trials: list[list[Any]]) -> None:
    """Raise unless the two give the same results, and leave the same values in their inputs."""
    aliases, state = Aliases(program), program.state
    if any(node.kind == GET_STATE and aliases.is_written(node.output) for node in program.walk()):
        # The second call shows what the first left in the buffers.
        state, module, trials = assembler.private_state(state), copy.deepcopy(module), [trials[0], *trials]
    runner = _Runner(source, {path: slot.value for path, slot in state.items()})
    refusals = []
    for inputs in trials:
        theirs, ours = (tree_map_only(Tensor, lambda x: x.detach().clone(), inputs) for _ in range(2))
        try:
            with _repeatable(module):
                expected = runner(theirs), theirs
        except Exception as error:
            refusals.append(f"({describe(inputs)}): {last_line(error)}")
            continue
        try:
            with _repeatable(module):
                fault = difference(expected, (module(*read_interface.nested_arguments(source, ours)), ours))
        except (RuntimeError, IndexError, torch.jit.Error) as error:
            fault = f"it raises where the program does not ({last_line(error).rstrip('.')})"
        if fault:
            raise ModelError(
                f"jitquant reads the exported program wrongly: on ({describe(inputs)}), {fault}. Please "
                "report it. The module that the program was exported from may work in its place."
            )
    if len(refusals) == len(trials):
        raise ModelError(
            f"The exported program cannot be checked, as it raises on the CPU on {refusals[-1]}. Export it "
            "on the CPU, or give a list of samples that it takes."
        )


@contextlib.contextmanager
def _repeatable(module: ScriptModule) -> Iterator[None]:
    with inference(module), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield
