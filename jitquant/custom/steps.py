"""What each stage of the pipeline does for custom modules."""

import copy
from collections.abc import Sequence
from dataclasses import replace

from torch import nn
from torch.jit import ScriptModule

from ..config.qconfigs import scripted_observer, to_request
from ..config.rules import is_named
from ..passes import Program, flatten
from ..passes.analysis import effects
from ..passes.analysis.aliasing import Aliases
from ..passes.backend.packing import using_engine
from ..passes.backend.target import Target
from ..passes.bridge.assembler import Slot, SlotRole
from ..passes.bridge.source import Source
from ..passes.calibration.recorders import SCOPE
from ..passes.errors import ConfigError, ModelError
from ..passes.ir import Builder, Node, types
from ..passes.ir.graph import GET_STATE
from ..passes.program import custom_calls, manifest
from ..passes.quant.statistics import result_key
from ..passes.torchscript import script
from ..qconfig import QConfig
from .mappings import Classes, CustomModules, check_complete, known_classes
from .rebuild import qconfig_of, rebuild, with_state_of
from .swaps import Swap, construct, with_qconfig

_REMEMBERED = "_jitquant_swaps"


def install(program: Program, swaps: Sequence[Swap]) -> None:
    """Put the observed modules in a program that was flattened with the custom ones kept whole."""
    for number, swap in enumerate(swaps):
        reads = _reads(program, swap.path)
        calls = [user for read in reads for user in read.output.users]
        if not reads and swap.path not in program.state:
            if any(swap.path.startswith(f"{path}.") for path in program.state):
                raise ModelError(
                    f"The custom module {swap.path} is picked at run time, so it cannot be swapped."
                )
            continue
        if any(call.kind != "prim::CallMethod" or call.attrs["name"] != "forward" for call in calls):
            raise ModelError(
                f"The custom module {swap.path} is a leaf, so the model may only call its forward. It also "
                "uses its attributes or other methods."
            )
        observed = _scripted(copy.deepcopy(swap.observed), calls, swap.path)
        _replace_module(program, swap.path, Slot.of_module(observed))
        program.module_classes[swap.path] = swap.float_name
        program.custom[swap.path] = {"class": swap.float_name, "is_static": swap.is_static, "number": number}
        for role in QConfig._fields:
            observer = scripted_observer(swap.qconfig, role)
            program.state[f"{SCOPE}.custom.{role}{number}"] = Slot.of_module(observer)
        for call in calls:
            call.path = swap.path
            if swap.is_static:
                _check_is_static_op(call, observed)
                custom_calls.from_call(call)


def request(program: Program, swaps: Sequence[Swap]) -> None:
    """Have each static custom module's input and result observed as its qconfig says."""
    requests = {swap.path: to_request(swap.qconfig, dynamic=False) for swap in swaps if swap.is_static}
    for node in program.walk():
        if node.kind == custom_calls.KIND:
            program.requests[node.name] = requests[node.path]


def remember(prepared: ScriptModule, swaps: Sequence[Swap]) -> ScriptModule:
    """Keep the eager modules with the Python object, as scripting loses what it cannot compile."""
    vars(prepared)[_REMEMBERED] = list(swaps)
    return prepared


def recall(prepared: ScriptModule, given: CustomModules | None) -> list[Swap]:
    """A prepared model's swaps. After a copy or a load, they are rebuilt from its submodules."""
    if _REMEMBERED in vars(prepared) and given is None:
        return list(vars(prepared)[_REMEMBERED])
    known, modules, swaps = known_classes(given), dict(prepared.named_modules(remove_duplicate=False)), []
    remembered = {swap.path: swap for swap in vars(prepared).get(_REMEMBERED, ())}
    for path, row in manifest.read(prepared).get("custom", {}).items():
        classes = next((found for key, found in known.items() if is_named(row["class"], key)), Classes())
        check_complete(row["class"], classes)
        if path in remembered:
            swaps.append(replace(remembered[path], quantized=classes.quantized))
            continue
        qconfig = qconfig_of(*(modules[f"{SCOPE}.custom.{role}{row['number']}"] for role in QConfig._fields))
        observed = rebuild(modules[path], path, known=[classes.observed])
        swaps.append(Swap(path, row["class"], observed, classes.quantized, qconfig, row["is_static"]))
    return swaps


def convert(program: Program, prepared: ScriptModule | None, swaps: Sequence[Swap], target: Target) -> None:
    """Make the quantized modules. A static one is made for each call, as each has its own range."""
    calibrated = dict(prepared.named_modules(remove_duplicate=False)) if prepared else {}
    for swap in swaps:
        calls = [user for read in _reads(program, swap.path) for user in read.output.users]
        if swap.path in calibrated and calls:
            swap = replace(swap, observed=with_state_of(swap.observed, calibrated[swap.path]))
        if not swap.is_static:
            if calls:
                _replace_module(program, swap.path, _quantized(target, swap, None, calls))
            continue
        for node in calls:
            seen = program.ranges.get(result_key(node.name))
            if seen is not None and seen.dtype is not None:
                path = program.unused_path(f"{swap.path}_quantized")
                slot = program.state[path] = _quantized(target, swap, seen.observer, [node])
                node.set_arg("quantized", Builder(node).state(path, slot.type))


def _quantized(target: Target, swap: Swap, seen: ScriptModule | None, calls: Sequence[Node]) -> Slot:
    observed, observer = with_qconfig(copy.deepcopy(swap.observed), swap.qconfig), swap.qconfig.activation()
    observed.activation_post_process = observer if seen is None else with_state_of(observer, seen)
    with using_engine(target.engine):
        eager = construct(swap.quantized, "from_observed", observed, swap.path)
        quantized = _scripted(eager, calls, swap.path)
    # A copy would pack its weights anew, for whichever engine is active then.
    return replace(Slot.of_module(quantized), role=SlotRole.PACKED)


def _reads(program: Program, path: str) -> list[Node]:
    return [node for node in program.walk() if node.kind == GET_STATE and node.attrs["path"] == path]


def _replace_module(program: Program, path: str, slot: Slot) -> None:
    program.state[path] = slot
    for read in _reads(program, path):
        read.output.type = slot.type


def _scripted(module: nn.Module, calls: Sequence[Node], path: str) -> ScriptModule:
    name = type(module).__name__
    try:
        scripted: ScriptModule = script(module)
        signature = Source(scripted).signature("forward")
    except Exception as error:
        raise ConfigError(f"{name}, which stands in for {path}, cannot be scripted: {error}") from error
    for call in calls:
        given, wanted = custom_calls.argument_types(call), [argument.type for argument in signature.arguments]
        fits = len(given) == len(wanted) and all(a.isSubtypeOf(b) for a, b in zip(given, wanted, strict=True))
        if not (fits and signature.returns[0].type.isSubtypeOf(call.output.type)):
            raise ConfigError(f"{name}.forward must take and return the same types as the forward of {path}.")
    return scripted


def _check_is_static_op(call: Node, observed: ScriptModule) -> None:
    operands = [value for value in call.inputs if types.is_tensor(value.type)]
    if not (operands and call.output.is_tensor):
        raise ConfigError(
            f"The custom module {call.path} is static, so it must take tensors and return one tensor. Give "
            "it a dynamic qconfig or None."
        )
    inner = flatten(observed)
    aliases, parameters = Aliases(inner), inner.methods["forward"].body.parameters
    for value, parameter in zip(call.inputs[1:], parameters, strict=True):
        if aliases.is_written(parameter) and effects.data_users(value) != [call]:
            raise ModelError(
                f"The custom module {call.path} writes to an input that the model also uses elsewhere. "
                "Its quantized form would get a copy, so make it work out of place."
            )
