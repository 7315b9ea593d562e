"""Quantization-aware training on a compiled model."""

from .fake_quantize import FakeQuantize, get_default_qat_qconfig
from .prepare import prepare_qat_jit
from .switches import (
    disable_fake_quant,
    disable_observer,
    enable_fake_quant,
    enable_observer,
    freeze_bn_stats,
    update_bn_stats,
)

__all__ = [
    "FakeQuantize",
    "disable_fake_quant",
    "disable_observer",
    "enable_fake_quant",
    "enable_observer",
    "freeze_bn_stats",
    "get_default_qat_qconfig",
    "prepare_qat_jit",
    "update_bn_stats",
]
