"""The functions of ``torch.ao.quantization.quantize_jit``, with the same signatures.

They take their scales from the given observers, run no accuracy passes, and emit ``quantized::``
ops for the active engine. ``drop_in_check`` has the one exception. They also take a plain module, and
``custom_modules``; see docs/guides/custom-modules.md.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.jit import ScriptModule

from . import tracing
from .config import Config, Rule, as_rules, requests
from .config.feasibility import check_requests
from .config.qconfigs import scripted_observer
from .custom import CustomModules, steps
from .custom.swaps import Swap, find_swaps
from .driver import phases
from .drop_in_check import validated, with_recorded_calls
from .passes import Program, pipelines, run
from .passes.backend.target import Target
from .passes.bridge import introspection
from .passes.bridge.assembler import SlotRole
from .passes.calibration.observe import movable_module, read_observers
from .passes.errors import ConfigError, ModelError
from .passes.targets import registry
from .passes.training.simulate import has_fake_quantizers
from .qat.convert import planned_as_trained, with_fixed_ranges
from .qconfig import QConfig
from .runtime import devices


def script_qconfig(qconfig: Any) -> QConfig:
    """A qconfig of the two observers, instantiated and scripted."""
    return QConfig(*(introspection.raw(scripted_observer(qconfig, role)) for role in QConfig._fields))


def script_qconfig_dict(qconfig_dict: Mapping[str, Any]) -> dict[str, QConfig | None]:
    return {path: script_qconfig(qconfig) if qconfig else None for path, qconfig in qconfig_dict.items()}


def fuse_conv_bn_jit(model: nn.Module, inplace: bool = False) -> ScriptModule:
    """A frozen float model in which batch norms are folded, wherever that is exact."""
    source = phases.compiled(model, inplace)
    return phases.deliver(phases.simplify(source, carry=True).to_module(), model, inplace)


def prepare_jit(
    model: nn.Module,
    qconfig_dict: Config,
    inplace: bool = False,
    *,
    custom_modules: CustomModules | None = None,
) -> ScriptModule:
    """A model with observers. Run it on sample inputs, then pass it to ``convert_jit``."""
    prepared = _prepare(phases.compiled(model, inplace), qconfig_dict, custom_modules, dynamic=False)
    return phases.deliver(devices.on_device_of(prepared, model), model, inplace)


def prepare_dynamic_jit(
    model: nn.Module,
    qconfig_dict: Config,
    inplace: bool = False,
    *,
    custom_modules: CustomModules | None = None,
) -> ScriptModule:
    """A model for ``convert_dynamic_jit``. It needs no calibration."""
    prepared = _prepare(phases.compiled(model, inplace), qconfig_dict, custom_modules, dynamic=True)
    return phases.deliver(devices.on_device_of(prepared, model), model, inplace)


def convert_jit(
    model: ScriptModule,
    inplace: bool = False,
    debug: bool = False,
    preserved_attrs: Iterable[str] | None = None,
    *,
    custom_modules: CustomModules | None = None,
) -> ScriptModule:
    """The quantized form of a prepared or trained model. ``debug`` gives the reference graph instead."""
    source = phases.compiled(model, inplace)
    preserved = list(preserved_attrs or ())
    if has_fake_quantizers(source):
        program = planned_as_trained(with_fixed_ranges(source), _active_target(), preserved)
        return phases.deliver(phases.finish(program, debug, is_drop_in=True), model, inplace)
    program, swaps = read_observers(source, preserved), steps.recall(source, custom_modules)
    unquantized, planned = program.copy(), _planned(program, swaps, source)
    result = phases.finish(planned.copy(), debug, is_drop_in=True)
    return phases.deliver(validated(result, planned, unquantized, source, preserved, debug), model, inplace)


def convert_dynamic_jit(
    model: ScriptModule,
    inplace: bool = False,
    debug: bool = False,
    preserved_attrs: Iterable[str] | None = None,
    *,
    custom_modules: CustomModules | None = None,
) -> ScriptModule:
    """The quantized form of a model from ``prepare_dynamic_jit``."""
    return convert_jit(model, inplace, debug, preserved_attrs, custom_modules=custom_modules)


def quantize_jit(
    model: nn.Module,
    qconfig_dict: Config,
    run_fn: Callable[..., Any] | None,
    run_args: Sequence[Any],
    inplace: bool = False,
    debug: bool = False,
    *,
    custom_modules: CustomModules | None = None,
) -> ScriptModule:
    """Prepare, calibrate with ``run_fn(prepared, *run_args)``, and convert.

    A module that does not script is traced on the calls that ``run_fn`` makes, so that runs twice.
    """
    if not run_fn:
        raise AssertionError("Static quantization needs run_fn, a function that runs the model on samples.")
    if not run_args:
        raise AssertionError("Static quantization needs run_args, a non-empty list of arguments for run_fn.")
    phases.check_inplace(model, inplace)
    source, _ = tracing.compiled(model, lambda module: run_fn(module, *run_args))
    prepared = _prepare(source, qconfig_dict, custom_modules, dynamic=False, lasting=False)
    devices.accept_any_device(devices.on_device_of(prepared, model), introspection.method_names(prepared))
    # Torch's optimizer gains nothing on a graph that is run a few times, and is slow on large ones.
    with torch.jit.optimized_execution(False):
        run_fn(prepared, *run_args)
    return phases.deliver(convert_jit(prepared, debug=debug), model, inplace)


def quantize_dynamic_jit(
    model: nn.Module,
    qconfig_dict: Config,
    inplace: bool = False,
    debug: bool = False,
    *,
    custom_modules: CustomModules | None = None,
) -> ScriptModule:
    """Quantize weights now, and activations at run time. It needs no data."""
    source = phases.compiled(model, inplace)
    program, swaps = _configured(source, _rules(qconfig_dict), custom_modules, dynamic=True)
    result = phases.finish(_planned(program, swaps, None), debug, is_drop_in=True)
    return phases.deliver(result, model, inplace)


def _rules(qconfig_dict: Config) -> list[Rule]:
    if qconfig_dict is None:
        raise ConfigError('qconfig_dict must map module paths, as strings, to qconfigs: {"": qconfig}.')
    return as_rules(qconfig_dict)


def _configured(
    model: ScriptModule,
    rules: Sequence[Rule],
    custom: CustomModules | None,
    dynamic: bool,
    carry: bool = False,
) -> tuple[Program, list[Swap]]:
    if "forward" not in introspection.method_names(model):
        raise ModelError("The model has no forward method. jitquant.quantize takes such models.")
    swaps = find_swaps(model, custom, rules, calibrated=not dynamic, dynamic=dynamic)
    program = phases.simplify(model, carry=carry, swaps=swaps)
    phases.check_is_float(model, program)
    requests.request_by_rules(program, rules, dynamic)
    steps.request(program, swaps)
    check_requests(program, _active_target())
    return program, swaps


def _prepare(
    model: ScriptModule, config: Config, custom: CustomModules | None, dynamic: bool, lasting: bool = True
) -> ScriptModule:
    rules = _rules(config)
    program, swaps = _configured(model, rules, custom, dynamic, carry=lasting)
    run(program, pipelines.OBSERVE)
    prepared = steps.remember(movable_module(program, share_weights=not lasting), swaps)
    return with_recorded_calls(prepared, rules)


def _planned(program: Program, swaps: Sequence[Swap], prepared: ScriptModule | None) -> Program:
    program.target = _active_target()
    # As in torch's own functions, plain attributes are kept only on request.
    program.for_host = {path for path in program.for_host if program.state[path].role is SlotRole.BUFFER}
    steps.convert(program, prepared, swaps, program.target)
    # As in torch, the model's input and its last layers' results are quantized to fixed ranges.
    skipped = frozenset({"protect_inputs", "guard_inputs", "keep_scores_apart"})
    program.settings = replace(program.settings, skipped=skipped)
    phases.plan(program)
    return program


def _active_target() -> Target:
    return registry.find(registry.active_engine())
