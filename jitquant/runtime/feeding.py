"""Runs a prepared model on the user's samples."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch.jit import ScriptModule

from ..passes.bridge import introspection
from ..passes.errors import CalibrationError, last_line
from ..passes.ir.data import tensors_in
from .calls import Call, Inputs, calls_with_progress, describe, inference
from .devices import call_across_devices
from .validation_set import ValidationSet

Calibration = Inputs | Callable[[Any], Any]


class ValidatedSamples(dict[str, Iterable[Any]]):
    """Samples for each method, with two shortcuts for a model whose calls take its own earlier outputs.

    ``calibrate`` makes the same calls on the model that it is given, so nothing is run twice. ``validation``
    returns the calls to validate the quantized model on.
    """

    def __init__(
        self,
        samples: Mapping[str, Iterable[Any]],
        calibrate: Callable[[Any, bool], None],
        validation: Callable[[], list[Call]],
    ) -> None:
        super().__init__(samples)
        self.calibrate, self.validation = calibrate, validation


def feed(
    prepared: ScriptModule,
    calibration: Calibration,
    progress: bool = False,
    keep: int = 0,
    may_be_empty: bool = False,
    watch: Callable[[Call], None] = lambda call: None,
) -> ValidationSet:
    """Run the samples one at a time, and ``keep`` that many calls of each method, spread over the set.

    ``watch`` is called with each call before it runs.
    """
    proxy = _ModelProxy(prepared, 0 if isinstance(calibration, ValidatedSamples) else keep, watch)
    with inference(prepared):
        if isinstance(calibration, ValidatedSamples):
            calibration.calibrate(proxy, progress)
        elif callable(calibration) and not isinstance(calibration, Iterable):
            calibration(proxy)
        else:
            for call in calls_with_progress(prepared, calibration, "calibrating", progress):
                proxy._run(call.copy(prepared))
    if not (proxy._count or may_be_empty):
        raise CalibrationError(
            "The calibration data is empty. Give at least one sample (100 is typical), or none at all "
            "for dynamic quantization."
        )
    return proxy._kept


class _ModelProxy:
    """Stands in for the prepared model, to count its calls and to explain their failures.

    Its own names are private, so that they hide none of the model's.
    """

    def __init__(self, model: ScriptModule, keep: int, watch: Callable[[Call], None]) -> None:
        self._model, self._watch = model, watch
        self._count = 0
        self._kept = ValidationSet(keep)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(Call("forward", args, kwargs))

    def __getattr__(self, name: str) -> Any:
        if name in introspection.method_names(self._model):
            return lambda *args, **kwargs: self._run(Call(name, args, kwargs))
        if name in ("to", "cpu", "cuda"):
            # The model stays where it is, as samples are brought to it.
            return lambda *args, **kwargs: self
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """A calibration function may reset the model's state by its attributes."""
        if "_kept" in vars(self) and name not in vars(self) and hasattr(self._model, name):
            setattr(self._model, name, value)
        else:
            vars(self)[name] = value

    def _run(self, call: Call) -> Any:
        index, self._count = self._count, self._count + 1
        self._watch(call)
        try:
            method = functools.partial(call_across_devices, self._model, getattr(self._model, call.method))
            result = self._kept.record(call, method)
        except Exception as error:
            raise CalibrationError(
                f"The model raised on calibration sample {index} ({describe([call.args, call.kwargs])}): "
                f"{last_line(error)}\nSamples must be inputs that the float model accepts."
            ) from error
        if any(t.is_floating_point() and not t.is_nested and t.isnan().any() for t in tensors_in(result)):
            raise CalibrationError(
                f"The model gave NaN on calibration sample {index}. Remove or repair that sample."
            )
        return result
