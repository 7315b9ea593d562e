"""Qconfigs: a pair of observer factories, one for activations and one for weights."""

from collections import namedtuple
from collections.abc import Callable
from typing import Any

import torch

from .observers import (
    HistogramObserver,
    MinMaxDynamicQuantObserver,
    MinMaxObserver,
    PerChannelMinMaxObserver,
    PlaceholderObserver,
)
from .passes.errors import ConfigError

ObserverFactory = Callable[[], Any]


class QConfig(namedtuple("QConfig", ["activation", "weight"])):
    """Takes observer classes or ``with_args`` factories, as each tensor needs an observer of its own."""

    __slots__ = ()

    def __new__(cls, activation: ObserverFactory, weight: ObserverFactory) -> "QConfig":
        for role, factory in (("activation", activation), ("weight", weight)):
            if isinstance(factory, torch.nn.Module):
                name = type(factory).__name__
                raise ConfigError(
                    f"{cls.__name__} got an observer instance as its {role}. Pass the class, as in "
                    f"{role}={name}, or {role}={name}.with_args(...) to set its arguments."
                )
        return super().__new__(cls, activation, weight)


class QConfigDynamic(QConfig):
    """A qconfig for ops that find their activations' range at run time."""

    __slots__ = ()

    def __new__(
        cls, activation: ObserverFactory | None = None, weight: ObserverFactory | None = None
    ) -> "QConfigDynamic":
        pair = super().__new__(
            cls, activation or default_dynamic_quant_observer, weight or default_weight_observer
        )
        assert isinstance(pair, QConfigDynamic)
        return pair


# Activations use 7 bits, so that x86 CPUs without VNNI do not saturate with 8-bit weights.
default_observer = MinMaxObserver.with_args(reduce_range=True)
default_histogram_observer = HistogramObserver.with_args(reduce_range=True)
default_dynamic_quant_observer = MinMaxDynamicQuantObserver.with_args(reduce_range=True)
default_weight_observer = MinMaxObserver.with_args(dtype=torch.qint8, qscheme=torch.per_tensor_symmetric)
default_per_channel_weight_observer = PerChannelMinMaxObserver.with_args(
    dtype=torch.qint8, qscheme=torch.per_channel_symmetric
)

default_qconfig = QConfig(default_observer, default_weight_observer)
default_per_channel_qconfig = QConfig(default_observer, default_per_channel_weight_observer)
default_dynamic_qconfig = QConfigDynamic(default_dynamic_quant_observer, default_weight_observer)
per_channel_dynamic_qconfig = QConfigDynamic(
    default_dynamic_quant_observer, default_per_channel_weight_observer
)
float16_dynamic_qconfig = QConfigDynamic(
    PlaceholderObserver.with_args(dtype=torch.float16, is_dynamic=True),
    PlaceholderObserver.with_args(dtype=torch.float16),
)


def get_default_qconfig(backend: str = "x86", version: int = 0) -> QConfig:
    """The static qconfig for one of torch's engines."""
    if version != 0:
        raise ConfigError(f"There is only version 0 of the default qconfigs, not {version}.")
    if backend == "qnnpack":
        return QConfig(HistogramObserver, default_weight_observer)
    if backend in ("x86", "fbgemm", "onednn"):
        return QConfig(default_histogram_observer, default_per_channel_weight_observer)
    raise ConfigError(f"There is no engine {backend!r}. Choose one of: x86, fbgemm, onednn, qnnpack.")
