"""Reads our qconfigs and torch's alike, by their shape."""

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

_TABLE_BITS = {"embedding_bag_byte": 8, "embedding_bag_4bit": 4}
# Of torch's histogram observer, and of ours.
_USUAL_BINS = (2048, 8192)
_EIGHT_BIT = (torch.quint8, torch.qint8, torch.uint8, torch.int8)


def to_request(qconfig: Any, dynamic: bool) -> Request:
    activation, weight = (scripted_observer(qconfig, role) for role in ("activation", "weight"))
    if bits := _table_bits(activation) or _table_bits(weight):
        weight_format = weight_only_format(bits)
        return Request(
            Precision.WEIGHT_ONLY, weight=weight, weight_format=weight_format, origin=Origin.QCONFIG
        )
    dynamic = dynamic or getattr(activation, "is_dynamic", False)
    if observer_traits.dtype(weight) == torch.float16 and (
        dynamic or observer_traits.dtype(activation) not in _EIGHT_BIT
    ):
        return Request(Precision.FLOAT16, weight=weight, origin=Origin.QCONFIG)
    if dynamic:
        # Torch's dynamic layers always reduce the range. Only our dynamic observer can ask otherwise.
        asks = getattr(activation, "is_dynamic", False) and hasattr(activation, "symmetric")
        return Request(
            Precision.DYNAMIC,
            weight=weight,
            origin=Origin.QCONFIG,
            reduce_range=bool(activation.reduce_range) if asks else True,
        )
    return Request(Precision.STATIC, activation, weight, reduce_range=True, origin=Origin.QCONFIG)


def is_default(qconfig: Any) -> bool:
    """Whether this is what ``get_default_qconfig`` gives for some engine, here or in torch."""
    x86, qnnpack = get_default_qconfig("x86"), get_default_qconfig("qnnpack")
    torchs_for_onednn = QConfig(qnnpack.activation, x86.weight)
    return is_qconfig(qconfig) and _settings(qconfig) in map(_settings, (x86, qnnpack, torchs_for_onednn))


def _settings(qconfig: Any) -> list[Any]:
    names = ("original_name", "dtype", "qscheme", "quant_min", "quant_max", "ch_axis")
    observers = [scripted_observer(qconfig, role) for role in QConfig._fields]
    has_usual_bins = getattr(observers[0], "bins", None) in _USUAL_BINS
    return [has_usual_bins, *(getattr(observer, name, None) for observer in observers for name in names)]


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


def _table_bits(observer: ScriptModule) -> int | None:
    if getattr(observer, "qscheme", None) == types.FLOAT_QPARAMS:
        return 4 if observer_traits.dtype(observer) == torch.quint4x2 else 8
    return _TABLE_BITS.get(getattr(observer, "custom_op", ""))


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
