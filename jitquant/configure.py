"""Turns what the user configured into one request per op."""

from collections.abc import Mapping
from typing import Any

import torch

from .observers import HistogramObserver
from .passes import Program
from .passes.bridge import assembler, types
from .passes.errors import ConfigError
from .passes.ops import table
from .passes.planning.request import Request, Scheme
from .passes.transforms.observe import script

_TABLE_BITS = {"embedding_bag_byte": 8, "embedding_bag_4bit": 4}


def request_automatically(program: Program, calibrated: bool) -> None:
    """Ask for all that can be had. The passes that choose schemes will narrow it down."""
    layers = Request(Scheme.STATIC, script(HistogramObserver())) if calibrated else Request(Scheme.DYNAMIC)
    no_data = Request(Scheme.FLOAT, reason="it needs calibration data")
    for node in program.walk():
        if node.name and (entry := table.lookup(node)):
            if Scheme.WEIGHT_ONLY in entry.schemes:
                program.requests[node.name] = Request(Scheme.WEIGHT_ONLY)
            else:
                program.requests[node.name] = (
                    layers if calibrated or Scheme.DYNAMIC in entry.schemes else no_data
                )


def request_by_qconfig(program: Program, qconfig_dict: Mapping[str, Any], dynamic: bool) -> None:
    """An op takes the entry of the nearest module around it."""
    requests = {path: qconfig and to_request(qconfig, dynamic) for path, qconfig in qconfig_dict.items()}
    for node in program.walk():
        path = node.path
        while path and path not in requests:
            path = path.rpartition(".")[0]
        if node.name and (request := requests.get(path)):
            program.requests[node.name] = request


def to_request(qconfig: Any, dynamic: bool) -> Request:
    """Reads our qconfigs and torch's alike, by their shape."""
    activation, weight = (scripted_observer(qconfig, role) for role in ("activation", "weight"))
    if bits := _table_bits(activation) or _table_bits(weight):
        return Request(Scheme.WEIGHT_ONLY, weight=weight, bits=bits)
    if _dtype(weight) == torch.float16:
        return Request(Scheme.FLOAT16, weight=weight)
    _check_has_qparams(weight, "weight")
    if dynamic or getattr(activation, "is_dynamic", False):
        # Torch's dynamic layers always reduce the range. Only our dynamic observer can ask otherwise.
        asks = getattr(activation, "is_dynamic", False) and hasattr(activation, "symmetric")
        return Request(
            Scheme.DYNAMIC, weight=weight, reduce_range=bool(activation.reduce_range) if asks else True
        )
    _check_has_qparams(activation, "activation")
    if hasattr(activation, "ch_axis") and activation.ch_axis != -1:
        raise ConfigError("8-bit kernels take one scale per activation tensor, not a per-channel observer.")
    return Request(Scheme.STATIC, activation, weight, reduce_range=True)


def scripted_observer(qconfig: Any, role: str) -> torch.jit.ScriptModule:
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
        return script(observer)
    except Exception as error:
        raise ConfigError(
            f"The {role} observer {type(observer).__name__} cannot be scripted: {error}"
        ) from error


def _dtype(observer: torch.jit.ScriptModule) -> torch.dtype | None:
    return types.dtype_of_code(getattr(observer, "dtype", -1))


def _table_bits(observer: torch.jit.ScriptModule) -> int | None:
    if getattr(observer, "qscheme", None) == types.FLOAT_QPARAMS:
        return 4 if _dtype(observer) == torch.quint4x2 else 8
    return _TABLE_BITS.get(getattr(observer, "custom_op", ""))


def _check_has_qparams(observer: torch.jit.ScriptModule, role: str) -> None:
    eight_bit = (torch.quint8, torch.qint8, torch.uint8, torch.int8)
    if (
        not hasattr(observer, "calculate_qparams")
        or hasattr(observer, "custom_op")
        or hasattr(observer, "get_tensor_value")
    ):
        raise ConfigError(
            f"The {role} observer {observer.original_name} gives no scale and zero point. It needs a "
            "calculate_qparams method marked with @torch.jit.export."
        )
    if hasattr(observer, "dtype") and _dtype(observer) not in eight_bit:
        raise ConfigError(
            f"The {role} observer has the dtype {_dtype(observer)}, but kernels take 8-bit ones."
        )
