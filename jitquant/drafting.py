"""The steps from a user's model and options to a result, which the entry points share."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn
from torch.jit import ScriptModule

from . import tracing
from .config import Rule, as_rules, requests, save_recipe
from .config.feasibility import check_requests
from .custom import steps
from .custom.swaps import Swap, find_swaps, with_observed
from .driver import budget, safety_net, sharding, stages, tuning
from .driver.constant_samples import constant_calibration
from .driver.repair import Draft, Repair, find_repair
from .driver.safety_net import SafetyNet
from .driver.settings import Settings
from .passes import Program, pipelines, run
from .passes.bridge import assembler
from .passes.calibration.observe import movable_module, read_observers
from .passes.errors import CalibrationError, ConfigError
from .passes.notices import notify
from .passes.program import manifest
from .passes.training.simulate import has_fake_quantizers
from .qat.convert import planned_as_trained, settled
from .runtime import models, validation_set
from .runtime.calls import Call
from .runtime.devices import on_cpu, placed_like
from .runtime.feeding import Calibration, Validated, feed
from .runtime.shapes import DistinctShapes
from .runtime.soundness import Verdict
from .runtime.validation_set import ValidationSet


class Source(NamedTuple):
    """The model to work from, its custom modules, and the calibration data, which tracing may have read."""

    model: ScriptModule
    swaps: list[Swap]
    calibration: Calibration | None


def compiled(
    model: models.Model, settings: Settings, calibration: Calibration | None, calibrated: bool
) -> Source:
    module = model if isinstance(model, nn.Module) else models.compiled(model)
    if isinstance(module, ScriptModule) and is_prepared(module):
        module = on_cpu(module)
        return Source(module, steps.recall(module, settings.custom_modules), calibration)
    if has_fake_quantizers(module):
        return Source(settled(models.compiled(module)), [], calibration)
    swaps = find_swaps(
        module, settings.custom_modules, [Rule("auto"), *as_rules(settings.config)], calibrated
    )
    if swaps:
        # A trace would not hold their observers.
        return Source(models.compiled(with_observed(module, swaps)), swaps, calibration)
    script, calibration = tracing.compiled(module, calibration, settings.preserved_attrs)
    return Source(script, [], calibration)


def drafted(
    model: ScriptModule, swaps: Sequence[Swap], calibration: Calibration | None, settings: Settings
) -> tuple[Draft, list[Call]]:
    """The program as it is before any repair, and a few of the calibration calls."""
    target = settings.chosen_target()
    if calibration is None and (option := settings.needs_samples()):
        raise CalibrationError(f"{option} needs calibration data to work with.")
    if has_fake_quantizers(model):
        program, samples = _as_trained(model, calibration, settings)
        return Draft(program, program, program), samples
    shapes = DistinctShapes()
    program, kept = observed(model, swaps, calibration, settings, shapes)
    program.target, program.options = target, settings.options()
    stages.check_calibrated(program)
    samples = safety_net.samples_for(
        program, calibration.validation() if isinstance(calibration, Validated) else kept
    )
    if settings.tune:
        margin = tuning.fastest_margin(program, safety_net.replayable(program, shapes.calls()))
        program.options = replace(program.options, cost_margin=margin)
    unchosen = program.copy()
    run(program, pipelines.CHOOSE, settings.dump)
    if settings.budget:
        if not samples and settings.evaluate is not None:
            kept = feed(program.to_module(share_weights=True), settings.evaluate, keep=2)
            samples = safety_net.samples_for(program, kept)
        budget.meet_budget(program, settings.budget, samples)
    chosen = program.copy()
    _plan(program, settings)
    samples = safety_net.replayable(program, validation_set.thinned(samples))
    return Draft(unchosen, chosen, program), samples


def _plan(chosen: Program, settings: Settings) -> None:
    if settings.save_recipe is not None:
        save_recipe([*as_rules(settings.config), *requests.rules_for(chosen)], settings.save_recipe)
    run(chosen, pipelines.PLAN, settings.dump)


def net_for(model: ScriptModule, draft: Draft, samples: Sequence[Call]) -> SafetyNet:
    if samples and is_prepared(model):
        model = read_observers(model).to_module(share_weights=True)
    return SafetyNet(model, draft.planned, samples)


def repair_for(draft: Draft, net: SafetyNet, outputs: list[Any] | None, settings: Settings) -> Repair:
    if not settings.may_repair():
        return Repair()
    own = find_repair(draft, net, outputs, settings.progress)
    if not settings.distributed:
        return own
    # All ranks must give one result, so the rank whose samples fared worst decides.
    return min(sharding.from_all_ranks(own), key=lambda repair: (not repair.eased, repair.margin))


def repaired(draft: Draft, repair: Repair, settings: Settings) -> Program:
    program = draft.with_eased(repair.eased)
    run(program, pipelines.CHOOSE, settings.dump)
    _plan(program, settings)
    program.plan.repair = repair.summary
    return program


def _as_trained(
    model: ScriptModule, calibration: Calibration | None, settings: Settings
) -> tuple[Program, list[Call]]:
    """The planned program of a model with fake-quantizers, and samples that serve only to check it."""
    if as_rules(settings.config) or settings.budget or settings.tune or settings.save_recipe:
        raise ConfigError(
            "This model has fake-quantizers, and is converted as it was trained. So config, tune, "
            "save_recipe and an accuracy budget do not apply."
        )
    if settings.weight_bits != 8:
        raise ConfigError(
            "This model has fake-quantizers, so its weights keep the bits that it was trained with."
        )
    kept = ValidationSet()
    if calibration is not None:
        kept = feed(assembler.reload(model), calibration, settings.progress, validation_set.SAMPLES)
    program = planned_as_trained(model, settings.chosen_target(), settings.preserved_attrs)
    return program, kept.samples(bool(program.used_state()))


def is_prepared(model: ScriptModule) -> bool:
    return manifest.stage_of(model) is manifest.Stage.PREPARED


def requested(
    model: ScriptModule, swaps: Sequence[Swap], settings: Settings, calibrated: bool, carry: bool = False
) -> Program:
    rules: Sequence[Rule] = as_rules(settings.config)
    program = stages.simplify(model, settings.preserved_attrs, settings.dump, carry, swaps)
    stages.check_is_float(model, program)
    program.options = settings.options()
    requests.request_automatically(program, calibrated, rules)
    steps.request(program, swaps)
    return program


def with_observers(model: models.Model, settings: Settings) -> ScriptModule:
    """A copy of the model, on its device, that records what it is run on."""
    original, swaps, _ = compiled(model, settings, None, calibrated=True)
    program = requested(original, swaps, settings, calibrated=True, carry=True)
    run(program, pipelines.OBSERVE)
    module = steps.remember(placed_like(movable_module(program), model), swaps)
    return validation_set.keep_calls(module, ValidationSet())


def observed(
    model: ScriptModule,
    swaps: Sequence[Swap],
    calibration: Calibration | None,
    settings: Settings,
    shapes: DistinctShapes,
) -> tuple[Program, ValidationSet]:
    """The float program, with its requests and whatever calibration saw. For tuning, ``shapes`` is filled."""
    if is_prepared(model):
        if as_rules(settings.config) or (settings.effort == "high" and not manifest.read(model)["grams"]):
            raise ConfigError(
                "A prepared model's config and effort are settled. Give them to jitquant.prepare."
            )
        prepared = model if calibration is None else copy.deepcopy(model)
    else:
        program = requested(model, swaps, settings, calibration is not None)
        check_requests(program, settings.chosen_target())
        if calibration is None:
            steps.convert(program, None, swaps, settings.chosen_target())
            return program, ValidationSet()
        run(program, pipelines.OBSERVE, settings.dump)
        prepared = program.to_module(share_weights=True)
    kept = validation_set.kept_by(prepared)
    if settings.distributed:
        sharding.check_distributed()
    if calibration is not None:
        count = budget.SAMPLES if settings.budget else validation_set.SAMPLES
        watch = shapes.add if settings.tune else lambda call: None
        kept = feed(prepared, calibration, settings.progress, count, settings.distributed, watch)
    if settings.distributed:
        sharding.sync_calibration(prepared)
    program = read_observers(prepared, list(settings.preserved_attrs))
    steps.convert(program, prepared, swaps, settings.chosen_target())
    return program, kept


class Quantized(NamedTuple):
    """A result, and how its outputs stand to the floor on the samples, the worst first."""

    result: ScriptModule
    verdicts: list[Verdict] | None


def quantized(
    model: models.Model, calibration: Calibration | None, settings: Settings, debug: bool = False
) -> Quantized:
    """All of ``quantize``. Without samples there are no verdicts."""
    original, swaps, calibration = compiled(model, settings, calibration, calibration is not None)
    draft, samples = drafted(original, swaps, calibration, settings)
    program, net = draft.planned, net_for(original, draft, samples)
    result = stages.finish(program.copy(), debug, settings.dump)
    if complaint := constant_calibration(program, samples):
        notify(complaint)
    # This comes first, so that repair never hides a broken kernel.
    inspection = net.inspect(
        result, program, seeks_faults_at_floor=settings.may_repair() and draft.has_free_layers()
    )
    mended = repair_for(draft, net, None if debug else inspection.outputs, settings)
    if mended.eased:
        del result, inspection
        program = repaired(draft, mended, settings)
        result = stages.finish(program.copy(), debug, settings.dump)
        inspection = net.inspect(result, program)
        if not program.plan.quantized():
            notify(f"No layer can be quantized without harm, so all stay in float: {mended.summary}.")
    net.warn(program, inspection.poor)
    return Quantized(result, inspection.verdicts if samples else None)
