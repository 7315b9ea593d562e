"""Turns qconfigs into requests. They are duck-typed, so torch's work as well as ours."""

from functools import partial
from typing import Any, cast

import torch
from torch.jit import ScriptModule

from ..passes.bridge import assembler
from ..passes.errors import ConfigError
from ..passes.ir import types
from ..passes.quant import observer_traits
from ..passes.quant.precision import Precision
from ..passes.quant.request import Origin, Request, weight_only_format
from ..passes.torchscript import script
from ..qconfig import QConfig, get_default_qconfig
from .rules import is_qconfig

_EMBEDDING_BITS = {"embedding_bag_byte": 8, "embedding_bag_4bit": 4}
# The default bins of torch's histogram observer, and of ours.
_DEFAULT_BINS = (2048, 8192)
_EIGHT_BIT = (torch.quint8, torch.qint8, torch.uint8, torch.int8)


def to_request(qconfig: Any, dynamic: bool) -> Request:
    activation, weight = (scripted_observer(qconfig, role) for role in ("activation", "weight"))
    request = partial(Request, weight=weight, origin=Origin.QCONFIG)
    if bits := _embedding_bits(activation) or _embedding_bits(weight):
        return request(Precision.WEIGHT_ONLY, weight_format=weight_only_format(bits))
    dynamic = dynamic or getattr(activation, "is_dynamic", False)
    if observer_traits.dtype(weight) == torch.float16 and (
        dynamic or observer_traits.dtype(activation) not in _EIGHT_BIT
    ):
        return request(Precision.FLOAT16)
    if dynamic:
        # Torch's dynamic layers always reduce the range. Only our dynamic observer can ask otherwise.
        is_ours = getattr(activation, "is_dynamic", False) and hasattr(activation, "symmetric")
        return request(Precision.DYNAMIC, reduce_range=bool(activation.reduce_range) if is_ours else True)
    return request(Precision.STATIC, activation, reduce_range=True)


def is_default(qconfig: Any) -> bool:
    """Whether this is what ``get_default_qconfig`` gives for some engine, here or in torch."""
    x86, qnnpack = get_default_qconfig("x86"), get_default_qconfig("qnnpack")
    torch_onednn = QConfig(qnnpack.activation, x86.weight)
    return is_qconfig(qconfig) and _settings(qconfig) in map(_settings, (x86, qnnpack, torch_onednn))


def _settings(qconfig: Any) -> list[Any]:
    names = ("original_name", "dtype", "qscheme", "quant_min", "quant_max", "ch_axis")
    observers = [scripted_observer(qconfig, role) for role in QConfig._fields]
    has_default_bins = getattr(observers[0], "bins", None) in _DEFAULT_BINS
    return [has_default_bins, *(getattr(observer, name, None) for observer in observers for name in names)]


def scripted_observer(qconfig: Any, role: str) -> ScriptModule:
    factory = getattr(qconfig, role, None)
    if assembler.is_raw_module(factory):
        return assembler.wrap(factory)
    if isinstance(factory, torch.nn.Module) or not callable(factory):
        raise ConfigError(
            f"A qconfig needs an observer class or a with_args factory as its {role}, as in "
            f"jitquant.get_default_qconfig(); got {qconfig!r}."
        )
    observer = factory()
    try:
        return cast(ScriptModule, script(observer))
    except Exception as error:
        raise ConfigError(
            f"The {role} observer {type(observer).__name__} cannot be scripted: {error}"
        ) from error


def _embedding_bits(observer: ScriptModule) -> int | None:
    if getattr(observer, "qscheme", None) == types.FLOAT_QPARAMS:
        return 4 if observer_traits.dtype(observer) == torch.quint4x2 else 8
    return _EMBEDDING_BITS.get(getattr(observer, "custom_op", ""))


def check_has_qparams(observer: ScriptModule, role: str) -> None:
    if (
        not hasattr(observer, "calculate_qparams")
        or hasattr(observer, "custom_op")
        or hasattr(observer, "get_tensor_value")
        or observer.original_name == "ReuseInputObserver"
    ):
        raise ConfigError(
            f"The {role} observer {observer.original_name} gives no scale and zero point. It needs a "
            "calculate_qparams method marked with @torch.jit.export."
        )
    if hasattr(observer, "dtype") and observer_traits.dtype(observer) not in _EIGHT_BIT:
        dtype = observer_traits.dtype(observer)
        raise ConfigError(f"The {role} observer has the dtype {dtype}, but kernels take 8-bit ones.")
