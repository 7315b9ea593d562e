"""``quantize``: the whole pipeline in one call. ``prepare`` and ``calibrate`` are its first half."""

import copy
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from torch.jit import ScriptModule

from .config import Config, Rule, as_rules, requests, save_recipe
from .config.feasibility import check_requests
from .custom import CustomModules, steps
from .custom.swaps import Swap, find_swaps, with_observed
from .driver import budget, safety_net, sharding, stages, tuning
from .driver.budget import Metric
from .driver.constant_samples import constant_calibration
from .driver.repair import Draft, Repair, find_repair
from .driver.safety_net import SafetyNet
from .driver.settings import Settings
from .passes import Program, pipelines, run
from .passes.bridge import assembler
from .passes.calibration.observe import read_observers
from .passes.errors import CalibrationError, ConfigError, ModelError
from .passes.notices import notify
from .passes.program import manifest
from .passes.program.runner import Dump
from .passes.training.simulate import has_fake_quantizers
from .qat.convert import planned_as_trained, settled
from .runtime import models
from .runtime.calls import Call
from .runtime.feeding import Calibration, feed, spread
from .runtime.shapes import DistinctShapes


def quantize(
    model: models.Model,
    calibration: Calibration | None = None,
    *,
    target: str = "auto",
    config: Config = (),
    custom_modules: CustomModules | None = None,
    cost_model: bool = True,
    tune: bool = False,
    effort: str = "normal",
    weight_bits: int = 8,
    quantized_dtypes: bool = True,
    oldest_torch: str | None = None,
    skip_passes: Iterable[str] = (),
    repair: bool = True,
    evaluate: Metric | None = None,
    max_drop: float | None = None,
    min_sqnr: float | None = None,
    save_recipe: str | os.PathLike[str] | None = None,
    distributed: bool = False,
    preserved_attrs: Iterable[str] = (),
    debug: bool = False,
    progress: bool = False,
    dump: Dump | None = None,
) -> ScriptModule:
    """An int8 form of ``model`` that loads in stock torch. The model itself is not changed.

    Args:
        model: A ScriptModule, an nn.Module that can be scripted, the path of an archive, or a model
            from ``prepare`` or ``prepare_qat_jit``.
        calibration: Typical inputs: an iterable of samples (tensors, tuples of arguments or dicts of
            keyword arguments), a mapping from method name to such an iterable, or a function that
            is given the model and runs it. Without it, only what needs no data is quantized.
        target: Where the result will run; see docs/targets.md.
        config: Rules, a qconfig_dict, a QConfigMapping or the path of a recipe file; see
            docs/configuration.md. What it does not mention is chosen automatically.
        custom_modules: ``{Float: (Observed, Quantized)}``; see docs/custom-modules.md.
        cost_model: If False, also quantize ops that are too small to gain from it.
        tune: Time candidates on this machine instead of estimating. The result may vary between runs.
        effort: "high" rounds weights so that their errors cancel, at a cost in time and memory.
        weight_bits: 4 gives most linear layers and large tables 4-bit weights. It needs target="turbo".
        quantized_dtypes: If False, the result neither holds nor creates quint8 or qint8 tensors.
        oldest_torch: The oldest torch that must load the result, such as "2.7".
        skip_passes: Accuracy passes to switch off; see docs/accuracy.md.
        repair: Ease the layers that would leave an output unsound on the samples; see docs/repair.md.
        evaluate: Gives a model's score, higher being better.
        max_drop: How far the score may fall below the float model's.
        min_sqnr: The least signal-to-noise ratio of each output on calibration samples, in decibels.
        save_recipe: A file to write the decisions to, for ``config`` to replay.
        distributed: Combine what all ranks of the default process group observe of their shards.
        preserved_attrs: Attributes to keep in the result.
        debug: Return the target's reference graph: float ops between quantize and dequantize.
        progress: Show a progress bar, if stderr is a terminal.
        dump: Called after each pass with its name and the IR.
    """
    settings = Settings(
        target=target,
        config=config,
        custom_modules=custom_modules,
        cost_model=cost_model,
        tune=tune,
        effort=effort,
        weight_bits=weight_bits,
        quantized_dtypes=quantized_dtypes,
        oldest_torch=oldest_torch,
        skip_passes=skip_passes,
        repair=repair,
        evaluate=evaluate,
        max_drop=max_drop,
        min_sqnr=min_sqnr,
        save_recipe=save_recipe,
        distributed=distributed,
        preserved_attrs=preserved_attrs,
        progress=progress,
        dump=dump,
    )
    original, swaps = _compiled(model, settings, calibration is not None)
    draft, samples = _draft(original, swaps, calibration, settings)
    program, net = draft.planned, _net(original, draft, samples)
    result = stages.finish(program.copy(), debug, dump)
    if complaint := constant_calibration(program, samples):
        notify(complaint)
    # This comes first, so that repair never hides a broken kernel.
    inspection = net.inspect(result, program)
    mended = _repair(draft, net, None if debug else inspection.outputs, settings)
    if mended.eased:
        del result, inspection
        program = _repaired(draft, mended, settings)
        result = stages.finish(program.copy(), debug, dump)
        inspection = net.inspect(result, program)
    net.warn(program, inspection.poor, mended.shortfall)
    return result


def prepare(
    model: models.Model,
    *,
    config: Config = (),
    custom_modules: CustomModules | None = None,
    effort: str = "normal",
) -> ScriptModule:
    """A copy of ``model`` that records what it is run on. It can be saved, loaded and merged.

    Pass it to ``calibrate``, or just run it, and then to ``quantize``, with any target.
    """
    settings = Settings(config=config, custom_modules=custom_modules, effort=effort)
    original, swaps = _compiled(model, settings, calibrated=True)
    program = _requested(original, swaps, settings, calibrated=True, carry=True)
    run(program, pipelines.OBSERVE)
    return steps.remember(program.to_module(), swaps)


def calibrate(prepared: ScriptModule, calibration: Calibration, *, progress: bool = False) -> None:
    """Run a prepared model on samples, one at a time and in constant memory."""
    if not (isinstance(prepared, ScriptModule) and _is_prepared(prepared)):
        raise ModelError("This model has no observers. Pass it through jitquant.prepare first.")
    feed(prepared, calibration, progress)


def load(path: str | os.PathLike[str]) -> ScriptModule:
    """A saved model, on the CPU, with the kernel library that it needs and packed for its own engine.

    The library is built first if need be. A file that is damaged or no archive gets a ``ModelError``.
    """
    return models.load(Path(path))


def planned(
    model: ScriptModule, calibration: Calibration | None = None, **options: Any
) -> tuple[Program, list[Call]]:
    """The float program with its final plan, and a few of the calibration calls."""
    settings = Settings(**options)
    original, swaps = _compiled(model, settings, calibration is not None)
    draft, samples = _draft(original, swaps, calibration, settings)
    mended = _repair(draft, _net(original, draft, samples), None, settings)
    return _repaired(draft, mended, settings) if mended.eased else draft.planned, samples


def _compiled(model: models.Model, settings: Settings, calibrated: bool) -> tuple[ScriptModule, list[Swap]]:
    """The model to work from, and its custom modules."""
    module = model if isinstance(model, nn.Module) else models.compiled(model)
    if isinstance(module, ScriptModule) and _is_prepared(module):
        return module, steps.recall(module, settings.custom_modules)
    if has_fake_quantizers(module):
        return settled(models.compiled(module)), []
    swaps = find_swaps(
        module, settings.custom_modules, [Rule("auto"), *as_rules(settings.config)], calibrated
    )
    return models.compiled(with_observed(module, swaps)), swaps


def _draft(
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
    program, samples = _observed(model, swaps, calibration, settings, shapes)
    program.target, program.options = target, settings.options()
    stages.check_calibrated(program)
    samples = safety_net.replayable(program, samples)
    if settings.tune:
        margin = tuning.fastest_margin(program, safety_net.replayable(program, shapes.calls()))
        program.options = replace(program.options, cost_margin=margin)
    unchosen = program.copy()
    run(program, pipelines.CHOOSE, settings.dump)
    if settings.budget:
        if not samples and settings.evaluate is not None:
            samples = feed(program.to_module(share_weights=True), settings.evaluate)
        budget.meet_budget(program, settings.budget, samples)
    chosen = program.copy()
    _plan(program, settings)
    samples = safety_net.replayable(program, spread(samples, safety_net.SAMPLES))
    return Draft(unchosen, chosen, program), samples


def _plan(chosen: Program, settings: Settings) -> None:
    if settings.save_recipe is not None:
        save_recipe([*as_rules(settings.config), *requests.rules_for(chosen)], settings.save_recipe)
    run(chosen, pipelines.PLAN, settings.dump)


def _net(model: ScriptModule, draft: Draft, samples: Sequence[Call]) -> SafetyNet:
    if samples and _is_prepared(model):
        model = read_observers(model).to_module(share_weights=True)
    return SafetyNet(model, draft.planned, samples)


def _repair(draft: Draft, net: SafetyNet, outputs: list[Any] | None, settings: Settings) -> Repair:
    if not settings.may_repair():
        return Repair()
    own = find_repair(draft, net, outputs, settings.progress)
    if not settings.distributed:
        return own
    # All ranks must give one result, so the rank whose samples fared worst decides.
    return min(sharding.from_all_ranks(own), key=lambda repair: (not repair.eased, repair.margin))


def _repaired(draft: Draft, repair: Repair, settings: Settings) -> Program:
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
    samples = []
    if calibration is not None:
        samples = feed(assembler.reload(model), calibration, settings.progress, safety_net.SAMPLES)
    return planned_as_trained(model, settings.chosen_target(), settings.preserved_attrs), samples


def _is_prepared(model: ScriptModule) -> bool:
    return manifest.stage_of(model) is manifest.Stage.PREPARED


def _requested(
    model: ScriptModule, swaps: Sequence[Swap], settings: Settings, calibrated: bool, carry: bool = False
) -> Program:
    rules: Sequence[Rule] = as_rules(settings.config)
    program = stages.simplify(model, settings.preserved_attrs, settings.dump, carry, swaps)
    program.options = settings.options()
    requests.request_automatically(program, calibrated, rules)
    steps.request(program, swaps)
    return program


def _observed(
    model: ScriptModule,
    swaps: Sequence[Swap],
    calibration: Calibration | None,
    settings: Settings,
    shapes: DistinctShapes,
) -> tuple[Program, list[Call]]:
    """The float program, with its requests and whatever calibration saw. For tuning, ``shapes`` is filled."""
    if _is_prepared(model):
        if as_rules(settings.config) or (settings.effort == "high" and not manifest.read(model)["grams"]):
            raise ConfigError(
                "A prepared model's config and effort are settled. Give them to jitquant.prepare."
            )
        prepared = model if calibration is None else copy.deepcopy(model)
    else:
        program = _requested(model, swaps, settings, calibration is not None)
        check_requests(program, settings.chosen_target())
        if calibration is None:
            steps.convert(program, None, swaps, settings.chosen_target())
            return program, []
        run(program, pipelines.OBSERVE, settings.dump)
        prepared = program.to_module(share_weights=True)
    samples = []
    if settings.distributed:
        sharding.check_distributed()
    if calibration is not None:
        kept = budget.SAMPLES if settings.budget else safety_net.SAMPLES
        watch = shapes.add if settings.tune else lambda call: None
        samples = feed(prepared, calibration, settings.progress, kept, settings.distributed, watch)
    if settings.distributed:
        sharding.sync_calibration(prepared)
    program = read_observers(prepared, list(settings.preserved_attrs))
    steps.convert(program, prepared, swaps, settings.chosen_target())
    return program, samples
