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
from ..passes.ir.signatures import Signature
from ..passes.notices import quiet
from ..passes.program import manifest
from .binding import Parameters
from .devices import for_model

Inputs = Iterable[Any] | Mapping[str, Iterable[Any]]
_NEEDS: "weakref.WeakKeyDictionary[ScriptModule, introspection.Needs]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Call:
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def copy(self, model: ScriptModule | None = None) -> "Call":
        """Clone the tensors onto ``model``'s device, keeping ``requires_grad`` only if it uses gradients."""
        gradients = needs(model).gradients

        def clone(x: torch.Tensor) -> torch.Tensor:
            return x.detach().clone().requires_grad_(gradients and x.requires_grad)

        args, kwargs = tree_map_only(torch.Tensor, clone, for_model((self.args, self.kwargs), model))
        return Call(self.method, args, kwargs)

    def positional(self, model: ScriptModule) -> "Call":
        """The same call with only positional arguments, for runtimes that take no keywords."""
        return self.placed(signature_of(model, self.method))

    def placed(self, signature: Signature) -> "Call":
        rest = signature.arguments[len(self.args) :]
        return Call(self.method, (*self.args, *(self.kwargs.get(a.name, a.default) for a in rest)), {})

    def shortened(self) -> "Call":
        """A quicker call that runs the same ops, where there is one."""
        return self

    def on(self, model: ScriptModule) -> Any:
        """Run for inference."""
        with inference(model):
            return self.invoke(model)

    def invoke(self, model: ScriptModule) -> Any:
        """Run on copies of the arguments, as a model may write to them."""
        return self.copy(model).apply(model)

    def apply(self, model: Any) -> Any:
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


def calls_with_progress(model: ScriptModule, samples: Any, title: str, progress: bool) -> Iterable[Call]:
    """The samples' calls, with a progress bar if that is wanted and stderr is a terminal."""
    total = None
    with contextlib.suppress(TypeError):
        total = sum(map(len, by_method(model, samples).values()))
    return tqdm(calls(model, samples), title, total, leave=False, disable=None if progress else True)


def calls(model: ScriptModule, samples: Any) -> Iterator[Call]:
    """The calls that an iterable of samples, or a mapping from method to one, stands for."""
    for method, items in by_method(model, samples).items():
        parameters = Parameters.of(signature_of(model, method))
        for index, sample in enumerate(each_sample(items)):
            args, kwargs = parameters.unpack(sample, has_labels=isinstance(items, DataLoader))
            if not parameters.fit(args, kwargs):
                held = f"the keys {', '.join(map(str, kwargs))}" if kwargs else f"{len(args)} value(s)"
                raise mismatch_error(index, method, parameters.names, f"it has {held}")
            yield Call(method, *for_model((args, kwargs), model))


def mismatch_error(index: int, method: str, names: Iterable[str], cause: object) -> CalibrationError:
    return CalibrationError(
        f"Sample {index} does not fit {method}({', '.join(names)}): {cause}. Give each sample as a tensor, "
        "a tuple of arguments or a dict of keyword arguments, without labels."
    )


def by_method(model: torch.nn.Module, samples: Any) -> Mapping[str, Any]:
    """The samples of each method. A dict of tensors, as a tokenizer returns, has one sample in each row."""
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


def describe(data: Any) -> str:
    return ", ".join(map(show_data, tensors_in(data))) or "no tensors"
