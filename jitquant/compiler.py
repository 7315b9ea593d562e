"""The way from a model and its options to a quantized model: read, measure, decide, emit and check."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import nn
from torch.jit import ScriptModule

from . import tracing
from .config import Rule, as_rules, requests, save_recipe
from .config.feasibility import check_requests
from .custom import steps
from .custom.swaps import Swap, find_swaps, with_observed
from .driver import goals, mixed_precision, phases, running, sharding, tuning
from .driver.constant_samples import constant_calibration
from .driver.trials import Trial
from .driver.validator import Validator
from .options import Options
from .passes import Program, pipelines, run
from .passes.bridge import assembler
from .passes.calibration.observe import movable_module, read_observers, read_statistics
from .passes.errors import CalibrationError, ConfigError
from .passes.log import timed
from .passes.notices import notify
from .passes.program import manifest
from .passes.training.simulate import has_fake_quantizers
from .qat.convert import planned_as_trained, with_fixed_ranges
from .runtime import exported, models, validation_set
from .runtime.calls import Call
from .runtime.devices import on_cpu, on_device_of
from .runtime.distinct_shapes import DistinctShapes
from .runtime.feeding import Calibration, ValidatedSamples, feed
from .runtime.validation_set import ValidationSet

# A budget is a promise about the samples, so more of them are kept for it.
_BUDGET_SAMPLES = 64


class _Input(NamedTuple):
    """The model to work from, its custom modules, and the calibration data, which tracing may have read."""

    model: ScriptModule
    swaps: list[Swap]
    calibration: Calibration | None


def quantize(model: models.Model, calibration: Calibration | None, options: Options) -> Trial:
    """The trial that won. Its module has been saved, loaded and held against the float model."""
    winner = decide(model, calibration, options)
    if options.debug:
        winner = replace(winner, debug=True)
    if complaint := constant_calibration(winner.program, winner.validator.samples):
        notify(complaint)
    winner.check()
    return winner


def decide(model: models.Model, calibration: Calibration | None, options: Options) -> Trial:
    """The final plan. A module is built for it only if the search had to try it."""
    with timed("reading the model"):
        given = _read(model, calibration, options, is_calibrated=calibration is not None)
    if has_fake_quantizers(given.model):
        return _as_trained(given, options)
    with timed("calibration"):
        program, validator = _measure(given, options)
    with timed("planning"):
        first = mixed_precision.first_trial(program, validator, options.dump)
    winner = first
    if goal := goals.goal_for(first, options):
        winner = mixed_precision.search(first, goal, options.progress, options.distributed)
    if options.save_recipe is not None:
        save_recipe([*as_rules(options.config), *requests.rules_for(winner.chosen)], options.save_recipe)
    return winner


def prepare(model: models.Model, options: Options) -> ScriptModule:
    """A copy of the model, on its device, that records what it is run on."""
    given = _read(model, None, options, is_calibrated=True)
    program = _requested(given, options, is_calibrated=True, carry=True)
    run(program, pipelines.OBSERVE)
    module = steps.remember(on_device_of(movable_module(program), model), given.swaps)
    return validation_set.record_calls(module, ValidationSet())


def is_prepared(model: object) -> bool:
    return manifest.kind_of(model) is manifest.ModelKind.PREPARED


def _read(
    model: models.Model, calibration: Calibration | None, options: Options, is_calibrated: bool
) -> _Input:
    is_python = isinstance(model, nn.Module) and not exported.is_exported(model)
    module: nn.Module = model if is_python else models.compiled(model, calibration)  # type: ignore[assignment]
    if isinstance(module, ScriptModule) and is_prepared(module):
        module = on_cpu(module)
        return _Input(module, steps.recall(module, options.custom_modules), calibration)
    if has_fake_quantizers(module):
        return _Input(with_fixed_ranges(models.compiled(module)), [], calibration)
    rules = [Rule("auto"), *as_rules(options.config)]
    if swaps := find_swaps(module, options.custom_modules, rules, is_calibrated):
        # A trace would not hold their observers.
        return _Input(models.compiled(with_observed(module, swaps)), swaps, calibration)
    script, calibration = tracing.compiled(module, calibration, options.preserved_attrs)
    return _Input(script, [], calibration)


def _requested(given: _Input, options: Options, is_calibrated: bool, carry: bool = False) -> Program:
    """The simplified float program, with a request for each op."""
    program = phases.simplify(given.model, options.preserved_attrs, options.dump, carry, given.swaps)
    phases.check_is_float(given.model, program)
    program.settings = options.for_passes()
    requests.request_automatically(program, is_calibrated, as_rules(options.config))
    steps.request(program, given.swaps)
    return program


def _measure(given: _Input, options: Options) -> tuple[Program, Validator]:
    """The float program with its statistics, and what its quantized forms will be held against."""
    target, shapes = options.chosen_target(), DistinctShapes()
    needs_data = {
        "tune": options.tune,
        "min_sqnr": options.min_sqnr is not None,
        "distributed": options.distributed,
    }
    for name, is_set in needs_data.items():
        if is_set and given.calibration is None:
            raise CalibrationError(f"{name} needs calibration data to work with.")
    prepared, kept, original = None, ValidationSet(), given.model
    if is_prepared(given.model):
        if as_rules(options.config) or (options.effort == "high" and not manifest.read(given.model)["grams"]):
            raise ConfigError(
                "A prepared model's config and effort are settled. Give them to jitquant.prepare."
            )
        prepared = given.model if given.calibration is None else copy.deepcopy(given.model)
        kept = _calibrate(prepared, given.calibration, options, shapes)
        program = read_observers(prepared, list(options.preserved_attrs))
        original = program.to_module(share_weights=True)
    else:
        program = _requested(given, options, given.calibration is not None)
        check_requests(program, target)
        if given.calibration is not None:
            observed = program.copy()
            run(observed, pipelines.OBSERVE, options.dump)
            prepared = observed.to_module(share_weights=True)
            kept = _calibrate(prepared, given.calibration, options, shapes)
            read_statistics(program, prepared)
    steps.convert(program, prepared, given.swaps, target)
    program.target, program.settings = target, options.for_passes()
    if is_prepared(given.model):
        program.settings = replace(program.settings, grams=bool(program.statistics.grams))
    phases.check_calibrated(program)
    if options.tune:
        margin = tuning.fastest_margin(program, running.replayable(program, shapes.calls()))
        program.settings = replace(program.settings, cost_margin=margin)
    return program, Validator(original, program, _samples(program, given.calibration, kept, options))


def _calibrate(
    prepared: ScriptModule, calibration: Calibration | None, options: Options, shapes: DistinctShapes
) -> ValidationSet:
    """Run a prepared model on the data, and keep some of the calls. For tuning, ``shapes`` is filled."""
    kept = validation_set.recorded_calls(prepared)
    if options.distributed:
        sharding.check_distributed()
    if calibration is not None:
        count = _BUDGET_SAMPLES if options.has_budget else validation_set.SAMPLES
        watch = shapes.add if options.tune else lambda call: None
        kept = feed(prepared, calibration, options.progress, count, options.distributed, watch)
    if options.distributed:
        sharding.sync_calibration(prepared)
    return kept


def _samples(
    program: Program, calibration: Calibration | None, kept: ValidationSet, options: Options
) -> Sequence[Call]:
    samples = running.samples_for(
        program, calibration.validation() if isinstance(calibration, ValidatedSamples) else kept
    )
    if not samples and options.evaluate is not None:
        samples = running.samples_for(
            program, feed(program.to_module(share_weights=True), options.evaluate, keep=2)
        )
    return (
        samples
        if options.min_sqnr is not None
        else running.replayable(program, validation_set.subsample(samples))
    )


def _as_trained(given: _Input, options: Options) -> Trial:
    """A model with fake-quantizers is converted as it was trained. Samples serve only to check it."""
    if as_rules(options.config) or options.has_budget or options.tune or options.save_recipe:
        raise ConfigError(
            "This model has fake-quantizers, and is converted as it was trained. So config, tune, "
            "save_recipe and an accuracy budget do not apply."
        )
    if options.weight_bits != 8:
        raise ConfigError(
            "This model has fake-quantizers, so its weights keep the bits that it was trained with."
        )
    target, kept = options.chosen_target(), ValidationSet()
    if given.calibration is not None:
        kept = feed(
            assembler.reload(given.model), given.calibration, options.progress, validation_set.SAMPLES
        )
    program = planned_as_trained(given.model, target, options.preserved_attrs)
    validator = Validator(given.model, program, kept.samples(bool(program.used_state())))
    return Trial(program, program, program, validator, options.dump)
