"""``quantize``: the whole pipeline in one call. ``prepare`` and ``calibrate`` are its first half."""

from typing import Any

from torch.jit import ScriptModule

from . import compiler
from .config import Config
from .custom import CustomModules
from .options import Options, takes_options
from .passes.calibration.observe import state_kept
from .passes.errors import ModelError
from .runtime import devices, models
from .runtime.feeding import Calibration, feed


@takes_options
def quantize(model: models.Model, calibration: Calibration | None = None, **options: Any) -> ScriptModule:
    """An int8 form of ``model``, as a ScriptModule. The model itself is not changed.

    Args:
        model: A ScriptModule, an nn.Module, the path of an archive, or a model from ``prepare`` or
            ``prepare_qat_jit``. A module that cannot be scripted is traced on the calibration data.
        calibration: Typical inputs: an iterable of samples (tensors, tuples of arguments or dicts of
            keyword arguments), a mapping from method name to such an iterable, or a function that
            is given the model and runs it. Without it, only what needs no data is quantized.
        options: Any of the fields of ``jitquant.Options``, such as ``target="turbo"``.
    """
    return compiler.quantize(model, calibration, Options(**options)).module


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
    return compiler.prepare(model, Options(config=config, custom_modules=custom_modules, effort=effort))


def calibrate(prepared: ScriptModule, calibration: Calibration, *, progress: bool = False) -> None:
    """Run a prepared model on samples, one at a time and in constant memory."""
    if not compiler.is_prepared(prepared):
        raise ModelError("This model has no observers. Pass it through jitquant.prepare first.")
    with state_kept(devices.with_weights_on_device(prepared)):
        feed(prepared, calibration, progress)
