"""Runs a prepared model on the user's samples."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from torch.jit import ScriptModule

from ..passes.bridge import introspection
from ..passes.errors import CalibrationError
from ..passes.ir.data import tensors_in
from .calls import Call, Inputs, describe, inference, last_line, shown_calls
from .devices import across_devices

Calibration = Inputs | Callable[[Any], Any]

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def feed(
    prepared: ScriptModule,
    calibration: Calibration,
    progress: bool = False,
    keep: int = 2,
    may_be_empty: bool = False,
    watch: Callable[[Call], None] = lambda call: None,
) -> list[Call]:
    """Run the samples, one at a time, and return ``keep`` calls of each method from all over the set.

    ``watch`` is shown each call before it runs.
    """
    recorder = _Recorder(prepared, keep, watch)
    if callable(calibration) and not isinstance(calibration, Iterable):
        with inference(prepared):
            calibration(recorder)
    else:
        with inference(prepared):
            for call in shown_calls(prepared, calibration, "calibrating", progress):
                recorder.run(call.copy(prepared))
    if not (recorder.count or may_be_empty):
        raise CalibrationError(
            "The calibration data is empty. Give at least one sample (100 is typical), or none at all "
            "for dynamic quantization."
        )
    return recorder.spread.calls()


class _Spread:
    """Holds ``most`` calls of each method: the first, and others evenly among however many follow.

    Multiples of the golden ratio fall evenly and have no period, so samples that take turns all show.
    """

    def __init__(self, most: int) -> None:
        self._most, self._seen = most, 0
        self._counts: Counter[str] = Counter()
        self._held: dict[str, dict[float, tuple[int, Call]]] = defaultdict(dict)

    def add(self, call: Call, copy: Callable[[Call], Call]) -> None:
        held, rank = self._held[call.method], self._counts[call.method] * _GOLDEN_RATIO % 1
        self._counts[call.method] += 1
        self._seen += 1
        if len(held) < self._most or rank < max(held):
            held[rank] = self._seen, copy(call)
        if len(held) > self._most:
            del held[max(held)]

    def calls(self) -> list[Call]:
        """The calls that were kept, in the order in which they came."""
        return [call for _, call in sorted(entry for held in self._held.values() for entry in held.values())]


def spread(samples: Iterable[Call], most: int) -> list[Call]:
    """``most`` calls of each method, from all over ``samples``."""
    chosen = _Spread(most)
    for call in samples:
        chosen.add(call, lambda call: call)
    return chosen.calls()


class _Recorder:
    """Stands in for the prepared model, to count its calls and to explain their failures."""

    def __init__(self, model: ScriptModule, keep: int, watch: Callable[[Call], None]) -> None:
        self._model, self._watch = model, watch
        self.count = 0
        self.spread = _Spread(keep)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(Call("forward", args, kwargs))

    def __getattr__(self, name: str) -> Any:
        if name in introspection.method_names(self._model):
            return lambda *args, **kwargs: self.run(Call(name, args, kwargs))
        if name in ("to", "cpu", "cuda"):
            # The model stays where it is, as samples are brought to it.
            return lambda *args, **kwargs: self
        return getattr(self._model, name)

    def run(self, call: Call) -> Any:
        index, self.count = self.count, self.count + 1
        self._watch(call)
        self.spread.add(call, lambda kept: kept.copy(self._model))
        try:
            result = across_devices(getattr(self._model, call.method), self._model)(*call.args, **call.kwargs)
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
