"""Runs a prepared model on the user's samples."""

import contextlib
import math
import os
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.jit import ScriptModule
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from .passes import manifest
from .passes.bridge import introspection
from .passes.bridge.assembler import tensors_in
from .passes.bridge.quiet import quiet
from .passes.bridge.signatures import REQUIRED, Signature
from .passes.errors import CalibrationError
from .passes.ir.printer import show_data

Inputs = Iterable[Any] | Mapping[str, Iterable[Any]]
Calibration = Inputs | Callable[[Any], Any]

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_NEEDS: "weakref.WeakKeyDictionary[ScriptModule, introspection.Needs]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Call:
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def copy(self, model: ScriptModule | None = None) -> "Call":
        """The copies require gradients where the arguments do, if ``model`` takes gradients."""
        gradients = needs(model).gradients

        def twin(x: torch.Tensor) -> torch.Tensor:
            return x.detach().clone().requires_grad_(gradients and x.requires_grad)

        args, kwargs = tree_map_only(torch.Tensor, twin, (self.args, self.kwargs))
        return Call(self.method, args, kwargs)

    def positional(self, model: ScriptModule) -> "Call":
        """The same call with every argument in its place, for runtimes that take no keywords."""
        rest = signature_of(model, self.method).arguments[len(self.args) :]
        return Call(self.method, (*self.args, *(self.kwargs.get(a.name, a.default) for a in rest)), {})

    def on(self, model: ScriptModule) -> Any:
        """Run on copies of the arguments, as a model may write to them."""
        private = self.copy(model)
        # Calling the module rather than its forward runs its hooks too.
        function = model if self.method == "forward" else getattr(model, self.method)
        with inference(model):
            return function(*private.args, **private.kwargs)


def needs(model: object) -> introspection.Needs:
    if not isinstance(model, ScriptModule):
        return introspection.Needs()
    if model not in _NEEDS:
        _NEEDS[model] = introspection.needs(model, is_flat=hasattr(model, manifest.ATTRIBUTE))
    return _NEEDS[model]


@contextlib.contextmanager
def inference(model: ScriptModule | None = None) -> Iterator[None]:
    """Run with neither autograd nor torch's optimizer, unless ``model`` needs them."""
    gradients, optimizer = needs(model)
    # Torch's optimizer gains nothing on a graph that is run a few times, and is slow on large ones.
    with quiet(), torch.set_grad_enabled(gradients), torch.jit.optimized_execution(optimizer):
        yield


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
        """In the order in which they came."""
        return [call for _, call in sorted(entry for held in self._held.values() for entry in held.values())]


def spread(samples: Sequence[Call], most: int) -> list[Call]:
    """``most`` calls of each method, from all over ``samples``."""
    chosen = _Spread(most)
    for call in samples:
        chosen.add(call, lambda call: call)
    return chosen.calls()


def shown_calls(model: ScriptModule, samples: Any, title: str, progress: bool) -> Iterable[Call]:
    """``calls``, with a progress bar if that is wanted and stderr is a terminal."""
    groups = list(samples.values()) if isinstance(samples, Mapping) else [samples]
    total = None
    with contextlib.suppress(TypeError):
        total = sum(map(len, groups))
    return tqdm(calls(model, samples), title, total, leave=False, disable=None if progress else True)


def calls(model: ScriptModule, samples: Any) -> Iterator[Call]:
    """The calls that an iterable of samples, or a mapping from method to one, stands for."""
    for method, items in (samples if isinstance(samples, Mapping) else {"forward": samples}).items():
        signature = signature_of(model, method)
        if isinstance(items, str | os.PathLike):
            raise CalibrationError("To take samples from a file, pass jitquant.read_samples(path, model).")
        if not isinstance(items, Iterable) or isinstance(items, bytes):
            raise CalibrationError(
                f"Calibration data must be an iterable of samples, not a {type(items).__name__}."
            )
        if isinstance(items, torch.Tensor):
            items = items.split(1) if items.dim() else [items]
        for index, sample in enumerate(items):
            yield _bind(method, signature, sample, index, has_labels=isinstance(items, DataLoader))


def signature_of(model: ScriptModule, method: str) -> Signature:
    methods = [name for name in introspection.method_names(model) if not name.startswith("_")]
    if method not in methods:
        raise CalibrationError(
            f"The model has no method {method!r} to give samples to; it has {', '.join(methods)}. Give a "
            "mapping from method name to samples, or a list of samples for forward."
        )
    return introspection.signature(model, method)


def _bind(method: str, signature: Signature, sample: Any, index: int, has_labels: bool) -> Call:
    names = list(signature.positions)
    required = [argument.name for argument in signature.arguments if argument.default is REQUIRED]
    sole = signature.arguments[0].type.kind() if len(required) == 1 else None
    call = Call(method, (sample,), {})
    if isinstance(sample, Mapping):
        if sole != "DictType" or required[0] in sample:
            call = Call(method, (), {k: v for k, v in sample.items() if k in names or not has_labels})
    elif isinstance(sample, tuple) or (isinstance(sample, list) and sole != "ListType"):
        if sole != "TupleType" or isinstance(next(iter(sample), None), tuple | list):
            is_labelled = has_labels and len(sample) == len(required) + 1
            call = Call(method, tuple(sample[:-1] if is_labelled else sample), {})
    given = [*names[: len(call.args)], *call.kwargs]
    if len(call.args) > len(names) or set(given) - set(names) or set(required) - set(given):
        held = f"the keys {', '.join(map(str, call.kwargs))}" if call.kwargs else f"{len(call.args)} value(s)"
        raise CalibrationError(
            f"Calibration sample {index} has {held}, but the model takes {method}({', '.join(names)}). "
            "Give each sample as a tensor, a tuple of arguments or a dict of keyword arguments, "
            "without labels."
        )
    return call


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
        return getattr(self._model, name)

    def run(self, call: Call) -> Any:
        index, self.count = self.count, self.count + 1
        self._watch(call)
        self.spread.add(call, lambda kept: kept.copy(self._model))
        try:
            result = getattr(self._model, call.method)(*call.args, **call.kwargs)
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


def describe(data: Any) -> str:
    return ", ".join(map(show_data, tensors_in(data))) or "no tensors"


def last_line(error: Exception) -> str:
    """The cause, without the interpreter's traceback that torch puts before it."""
    lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return lines[-1] if "TorchScript" in lines[0] else lines[0]
