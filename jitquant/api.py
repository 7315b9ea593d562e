"""``quantize``: the whole pipeline in one call. ``prepare`` and ``calibrate`` are its first half."""

import os
from collections.abc import Iterable
from typing import Any

from torch.jit import ScriptModule

from . import drafting
from .config import Config
from .custom import CustomModules
from .driver.budget import Metric
from .driver.settings import Settings
from .passes import Program
from .passes.calibration.observe import state_kept
from .passes.errors import ModelError
from .passes.program.runner import Dump
from .runtime import devices, models
from .runtime.calls import Call
from .runtime.feeding import Calibration, feed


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
    """An int8 form of ``model``, as a ScriptModule. The model itself is not changed.

    Args:
        model: A ScriptModule, an nn.Module, the path of an archive, or a model from ``prepare`` or
            ``prepare_qat_jit``. A module that cannot be scripted is traced on the calibration data.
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
    return drafting.quantized(model, calibration, settings, debug).result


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
    return drafting.with_observers(
        model, Settings(config=config, custom_modules=custom_modules, effort=effort)
    )


def calibrate(prepared: ScriptModule, calibration: Calibration, *, progress: bool = False) -> None:
    """Run a prepared model on samples, one at a time and in constant memory."""
    if not (isinstance(prepared, ScriptModule) and drafting.is_prepared(prepared)):
        raise ModelError("This model has no observers. Pass it through jitquant.prepare first.")
    with state_kept(devices.gathered(prepared)):
        feed(prepared, calibration, progress)


def planned(
    model: ScriptModule, calibration: Calibration | None = None, **options: Any
) -> tuple[Program, list[Call]]:
    """The float program with its final plan, and a few of the calibration calls."""
    settings = Settings(**options)
    original, swaps, calibration = drafting.compiled(model, settings, calibration, calibration is not None)
    draft, samples = drafting.drafted(original, swaps, calibration, settings)
    mended = drafting.repair_for(draft, drafting.net_for(original, draft, samples), None, settings)
    return drafting.repaired(draft, mended, settings) if mended.eased else draft.planned, samples
