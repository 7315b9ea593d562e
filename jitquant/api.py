"""``quantize``: the whole pipeline in one call. ``prepare`` and ``calibrate`` are its first half."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch.jit import ScriptModule

from . import budget, checks, configure, models, sharding, stages, tuning
from .budget import Metric
from .calibration import Calibration, Call, feed
from .config import Config, Rule, as_rules, save_recipe
from .config.feasibility import check_requests
from .passes import Program, manifest, pipelines, run
from .passes.bridge import assembler
from .passes.errors import CalibrationError, ConfigError, ModelError
from .passes.runner import Dump
from .passes.transforms.observe import read_observers
from .settings import Settings


def quantize(
    model: models.Model,
    calibration: Calibration | None = None,
    *,
    target: str = "auto",
    config: Config = (),
    cost_model: bool = True,
    tune: bool = False,
    effort: str = "normal",
    quantized_dtypes: bool = True,
    skip_passes: Iterable[str] = (),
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
            from ``prepare``.
        calibration: Typical inputs: an iterable of samples (tensors, tuples of arguments or dicts of
            keyword arguments), a mapping from method name to such an iterable, or a function that
            is given the model and runs it. Without it, only what needs no data is quantized.
        target: Where the result will run; see docs/targets.md.
        config: Rules, a qconfig_dict, a QConfigMapping or the path of a recipe file; see
            docs/configuration.md. What it does not mention is chosen automatically.
        cost_model: If False, also quantize ops that are too small to gain from it.
        tune: Time candidates on this machine instead of estimating. The result may vary between runs.
        effort: "high" rounds weights so that their errors cancel, at a cost in time and memory.
        quantized_dtypes: If False, the result neither holds nor creates quint8 or qint8 tensors.
        skip_passes: Accuracy passes to switch off; see docs/accuracy.md.
        evaluate: Gives a model's score, higher being better.
        max_drop: How far the score may fall below the float model's.
        min_sqnr: The least signal-to-noise ratio of the outputs on calibration samples, in decibels.
        save_recipe: A file to write the decisions to, for ``config`` to replay.
        distributed: Combine what all ranks of the default process group observe of their shards.
        preserved_attrs: Attributes to keep in the result.
        debug: Return the target's reference graph: float ops between quantize and dequantize.
        progress: Show a progress bar, if stderr is a terminal.
        dump: Called after each pass with its name and the IR.
    """
    options = {name: value for name, value in locals().items() if name in Settings.__dataclass_fields__}
    settings, original = Settings(**options), models.compiled(model)
    program, samples = _plan(original, calibration, settings)
    result = stages.finish(program.copy(), debug, dump)
    if samples and _is_prepared(original):
        original = read_observers(original).to_module(share_weights=True)
    checks.verify(original, result, program, samples)
    return result


def prepare(model: models.Model, *, config: Config = (), effort: str = "normal") -> ScriptModule:
    """A copy of ``model`` that records what it is run on. It can be saved, loaded and merged.

    Pass it to ``calibrate``, or just run it, and then to ``quantize``.
    """
    program = _requested(models.compiled(model), Settings(config=config, effort=effort), True, carry=True)
    run(program, ["insert_observers"])
    return program.to_module()


def calibrate(prepared: ScriptModule, calibration: Calibration, *, progress: bool = False) -> None:
    """Run a prepared model on samples, one at a time and in constant memory."""
    if not (isinstance(prepared, ScriptModule) and _is_prepared(prepared)):
        raise ModelError("This model has no observers. Pass it through jitquant.prepare first.")
    feed(prepared, calibration, progress)


def planned(
    model: ScriptModule, calibration: Calibration | None = None, **options: Any
) -> tuple[Program, list[Call]]:
    """The float program with its final plan, and the first few calibration calls."""
    return _plan(model, calibration, Settings(**options))


def _plan(
    model: ScriptModule, calibration: Calibration | None, settings: Settings
) -> tuple[Program, list[Call]]:
    target = settings.chosen_target()
    if calibration is None and (option := settings.needs_samples()):
        raise CalibrationError(f"{option} needs calibration data to work with.")
    program, samples = _observed(model, calibration, settings)
    program.target, program.options = target, settings.options()
    stages.check_calibrated(program)
    if settings.tune:
        program.options = replace(program.options, cost_margin=tuning.fastest_margin(program, samples[:1]))
    run(program, pipelines.CHOOSE, settings.dump)
    if settings.budget:
        if not samples and settings.evaluate is not None:
            samples = feed(program.to_module(share_weights=True), settings.evaluate)
        budget.meet_budget(program, settings.budget, samples)
    if settings.save_recipe is not None:
        save_recipe([*as_rules(settings.config), *configure.rules_for(program)], settings.save_recipe)
    run(program, pipelines.PLAN, settings.dump)
    return program, _first_of_each(samples)


def _is_prepared(model: ScriptModule) -> bool:
    return manifest.read(model).get("stage") == "prepared"


def _requested(model: ScriptModule, settings: Settings, calibrated: bool, carry: bool = False) -> Program:
    rules: Sequence[Rule] = as_rules(settings.config)
    program = stages.simplify(model, settings.preserved_attrs, settings.dump, carry)
    program.options = settings.options()
    configure.request_automatically(program, calibrated, rules)
    return program


def _observed(
    model: ScriptModule, calibration: Calibration | None, settings: Settings
) -> tuple[Program, list[Call]]:
    """The float program, with its requests and whatever calibration saw."""
    if _is_prepared(model):
        if as_rules(settings.config) or (settings.effort == "high" and not manifest.read(model)["grams"]):
            raise ConfigError(
                "A prepared model's config and effort are settled. Give them to jitquant.prepare."
            )
        prepared = model if calibration is None else assembler.reload(model)
    else:
        program = _requested(model, settings, calibration is not None)
        check_requests(program, settings.chosen_target())
        if calibration is None:
            return program, []
        run(program, ["insert_observers"], settings.dump)
        prepared = program.to_module(share_weights=True)
    samples = []
    if settings.distributed:
        sharding.check_distributed()
    if calibration is not None:
        kept = budget.SAMPLES if settings.budget else checks.SAMPLES
        samples = feed(prepared, calibration, settings.progress, kept, may_be_empty=settings.distributed)
    if settings.distributed:
        sharding.sync_calibration(prepared)
    return read_observers(prepared, list(settings.preserved_attrs)), samples


def _first_of_each(samples: Sequence[Call]) -> list[Call]:
    methods = [call.method for call in samples]
    return [call for index, call in enumerate(samples) if methods[:index].count(call.method) < checks.SAMPLES]
