"""Moves a user's model to the CPU, where passes run, and samples to the device of the model."""

import copy
import io
import itertools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ..observers.merging import load_records, records_of
from ..passes.bridge import devices
from ..passes.bridge.devices import CPU, accelerators_in, moved
from ..passes.calibration.recorders import SCOPE
from ..passes.errors import ModelError
from ..passes.ir.data import tensors_in
from . import archives
from .wrapped_methods import wrap_methods

_Module = TypeVar("_Module", bound=nn.Module)


def on_cpu(model: _Module) -> _Module:
    """The model if it is all on the CPU, and otherwise a copy that is. No copy is made on its device."""
    try:
        return cast(
            _Module, _compiled_on_cpu(model) if isinstance(model, ScriptModule) else _eager_on_cpu(model)
        )
    except (RuntimeError, TypeError) as error:
        raise ModelError(
            f"The model is not on the CPU, and cannot be copied there ({error}). Move it with model.cpu()."
        ) from error


def _compiled_on_cpu(model: ScriptModule) -> ScriptModule:
    if devices.is_on_cpu(model):
        return model
    # A deep copy would share its code with the model, and that code may name a device.
    clone = archives.load(io.BytesIO(archives.archive_of(model)))
    # An archive leaves out the statistics of a few rows.
    load_records(clone, records_of(model))
    vars(clone).update({name: note for name, note in vars(model).items() if name.startswith(SCOPE)})
    return clone


def _eager_on_cpu(model: nn.Module) -> nn.Module:
    copies: dict[int, Any] = {}
    for part in model.modules():
        if isinstance(part, ScriptModule):
            if (clone := _compiled_on_cpu(part)) is not part:
                copies[id(part)] = clone
        else:
            copies |= {id(x): _copy_on_cpu(x) for x in tree_leaves(vars(part)) if accelerators_in(x)}
    return copy.deepcopy(model, copies) if copies else model


def _copy_on_cpu(data: Tensor | torch.device) -> Tensor | torch.device:
    if isinstance(data, nn.Parameter):
        return nn.Parameter(data.detach().cpu(), data.requires_grad)
    return data.detach().cpu() if isinstance(data, Tensor) else CPU


class ForceCpu(TorchFunctionMode):
    """Runs eager code on the CPU, even if it names another device or reads tensors from one."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function is Tensor.cuda:
            function, args, kwargs = Tensor.to, (args[0], CPU), {}
        if function is Tensor.to and len(args) > 1 and type(args[1]) in (str, int):
            args = (args[0], CPU, *args[2:])
        if kwargs.get("device") is not None:
            kwargs["device"] = CPU
        if accelerators_in([args, kwargs]):
            args, kwargs = tree_map_only(torch.device, lambda _: CPU, moved((args, kwargs), CPU))
        return function(*args, **kwargs)


def device_of(model: nn.Module) -> torch.device:
    """The device of a model's first parameter or buffer, or of a frozen model's constants."""
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        return next(iter(accelerators_in(tensor)), CPU)
    return next(iter(devices.accelerators_of(model)), CPU) if isinstance(model, ScriptModule) else CPU


def on_device_of(prepared: ScriptModule, model: object) -> ScriptModule:
    """``prepared``, moved to the device of the model that it was made from."""
    device = device_of(model) if isinstance(model, nn.Module) else CPU
    return prepared if device == CPU else devices.move(prepared, device)


def with_weights_on_device(prepared: ScriptModule) -> ScriptModule:
    """``prepared``, with its weights on its device too. After ``to`` alone, each call copies them."""
    return devices.move(prepared, running_device(prepared))


def running_device(model: object) -> torch.device:
    """Where jitquant runs a model: a prepared one on its own device, and any other on the CPU."""
    shape_log = getattr(getattr(model, SCOPE, None), "ledger", None)
    return CPU if shape_log is None else cast(torch.device, shape_log.rows.device)


def for_model(data: Any, model: object) -> Any:
    """Move arguments to the model's device. A GPU sample may keep some on the CPU, such as lengths."""
    device, found = running_device(model), {tensor.device for tensor in tensors_in(data)}
    return data if device in found and found <= {device, CPU} else moved(data, device)


def call_across_devices(model: object, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a model's method with tensors from any device, and return the results on that device."""
    given = (args, kwargs)
    if (placed := for_model(given, model)) is given or not any(True for _ in tensors_in(given)):
        return method(*args, **kwargs)
    return moved(method(*placed[0], **placed[1]), next(iter(accelerators_in(given)), CPU))


def accept_any_device(private: _Module, methods: Iterable[str]) -> _Module:
    """Let a user's function call these methods of our private model with tensors on any device."""
    wrap_methods(private, methods, lambda *args, **kwargs: call_across_devices(private, *args, **kwargs))
    return private
