"""A call of a model's method, and how the user's samples become calls."""

import contextlib
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.jit import ScriptModule
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from ..passes.bridge import introspection
from ..passes.errors import CalibrationError
from ..passes.ir.data import tensors_in
from ..passes.ir.printer import show_data
from ..passes.ir.signatures import REQUIRED, Signature
from ..passes.notices import quiet
from ..passes.program import manifest
from .devices import for_model

Inputs = Iterable[Any] | Mapping[str, Iterable[Any]]
_NEEDS: "weakref.WeakKeyDictionary[ScriptModule, introspection.Needs]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Call:
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def copy(self, model: ScriptModule | None = None) -> "Call":
        """Copies for ``model``: on its device, and requiring gradients as before if it takes gradients."""
        gradients = needs(model).gradients

        def twin(x: torch.Tensor) -> torch.Tensor:
            return x.detach().clone().requires_grad_(gradients and x.requires_grad)

        args, kwargs = tree_map_only(torch.Tensor, twin, for_model((self.args, self.kwargs), model))
        return Call(self.method, args, kwargs)

    def positional(self, model: ScriptModule) -> "Call":
        """The same call with every argument in its place, for runtimes that take no keywords."""
        return self.placed(signature_of(model, self.method))

    def placed(self, signature: Signature) -> "Call":
        rest = signature.arguments[len(self.args) :]
        return Call(self.method, (*self.args, *(self.kwargs.get(a.name, a.default) for a in rest)), {})

    def on(self, model: ScriptModule) -> Any:
        """Run for inference."""
        with inference(model):
            return self.invoke(model)

    def invoke(self, model: ScriptModule) -> Any:
        """Run on copies of the arguments, as a model may write to them."""
        return self.copy(model).made_on(model)

    def made_on(self, model: Any) -> Any:
        # Calling the module rather than its forward runs its hooks too.
        function = model if self.method == "forward" else getattr(model, self.method)
        return function(*self.args, **self.kwargs)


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


def shown_calls(model: ScriptModule, samples: Any, title: str, progress: bool) -> Iterable[Call]:
    """The samples' calls, with a progress bar if that is wanted and stderr is a terminal."""
    total = None
    with contextlib.suppress(TypeError):
        total = sum(map(len, by_method(model, samples).values()))
    return tqdm(calls(model, samples), title, total, leave=False, disable=None if progress else True)


def calls(model: ScriptModule, samples: Any) -> Iterator[Call]:
    """The calls that an iterable of samples, or a mapping from method to one, stands for."""
    for method, items in by_method(model, samples).items():
        signature = signature_of(model, method)
        for index, sample in enumerate(each_sample(items)):
            call = _bind(method, signature, sample, index, has_labels=isinstance(items, DataLoader))
            yield Call(method, *for_model((call.args, call.kwargs), model))


def by_method(model: torch.nn.Module, samples: Any) -> Mapping[str, Any]:
    """Each method's samples. Tensors by argument, as a tokenizer gives them, are a sample in each row."""
    if not isinstance(samples, Mapping):
        return {"forward": samples}
    columns = [x for key, x in samples.items() if torch.is_tensor(x) and not hasattr(model, str(key))]
    if len(columns) < len(samples) or len({x.shape[:1] for x in columns}) != 1 or not columns[0].dim():
        return samples
    rows = zip(*(x.split(1) for x in columns), strict=True)
    return {"forward": [dict(zip(samples, row, strict=True)) for row in rows]}


def each_sample(items: Any) -> Iterable[Any]:
    if isinstance(items, str | os.PathLike):
        raise CalibrationError("To take samples from a file, pass jitquant.read_samples(path, model).")
    if not isinstance(items, Iterable) or isinstance(items, bytes):
        raise CalibrationError(
            f"Calibration data must be an iterable of samples, not a {type(items).__name__}."
        )
    if isinstance(items, torch.Tensor):
        return items.split(1) if items.dim() else [items]
    return items


def signature_of(model: ScriptModule, method: str) -> Signature:
    methods = [name for name in introspection.method_names(model) if not name.startswith("_")]
    if method not in methods:
        raise CalibrationError(
            f"The model has no method {method!r} to give samples to; it has {', '.join(methods)}. Give a "
            "mapping from method name to samples, or a list of samples for forward."
        )
    return introspection.signature(model, method)


def required_names(signature: Signature) -> list[str]:
    return [argument.name for argument in signature.arguments if argument.default is REQUIRED]


def sole_kind(signature: Signature) -> str | None:
    """The kind of type of the only required parameter. A sample of that kind is not to be unpacked."""
    return signature.arguments[0].type.kind() if len(required_names(signature)) == 1 else None


def _bind(method: str, signature: Signature, sample: Any, index: int, has_labels: bool) -> Call:
    names, required, sole = list(signature.positions), required_names(signature), sole_kind(signature)
    call = Call(method, (sample,), {})
    if isinstance(sample, Mapping):
        call = Call(method, (dict(sample),), {})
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


def describe(data: Any) -> str:
    return ", ".join(map(show_data, tensors_in(data))) or "no tensors"


def last_line(error: Exception) -> str:
    """The cause, without the interpreter's traceback that torch puts before it."""
    lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return lines[-1] if "TorchScript" in lines[0] else lines[0]
