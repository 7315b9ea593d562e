"""The module that simulates rounding, and the default qconfigs made of it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..observers import MovingAverageMinMaxObserver, MovingAveragePerChannelMinMaxObserver, Observer
from ..observers.base import PER_CHANNEL
from ..passes.errors import ConfigError
from ..passes.quant.request import Scheme
from ..passes.targets import registry
from ..qconfig import QConfig, get_default_qconfig


class FakeQuantize(Observer):
    """Rounds a float tensor as 8-bit kernels will, and lets gradients through where it does not clip.

    ``observer(**arguments)`` chooses the range. In evaluation mode the range holds still, so that
    test data does not move it, unless there is none yet or rounding is switched off for calibration.
    """

    scale: Tensor
    zero_point: Tensor
    fake_quant_enabled: Tensor
    observer_enabled: Tensor
    has_range: Tensor

    def __init__(self, observer: Callable[..., Any] = MovingAverageMinMaxObserver, **arguments: Any) -> None:
        inner = observer(**arguments)
        if getattr(inner, "quant_max", None) is None:
            raise ConfigError(
                f"FakeQuantize needs an observer that chooses a range, not {type(inner).__name__}."
            )
        super().__init__(inner.dtype)
        self.activation_post_process = inner
        self.qscheme, self.quant_min, self.quant_max = inner.qscheme, inner.quant_min, inner.quant_max
        self.is_per_channel = inner.qscheme in PER_CHANNEL
        self.ch_axis = getattr(inner, "ch_axis", -1)
        self.register_buffer("scale", torch.ones(1))
        self.register_buffer("zero_point", torch.zeros(1, dtype=torch.int32))
        self.register_buffer("fake_quant_enabled", torch.ones(1, dtype=torch.uint8))
        self.register_buffer("observer_enabled", torch.ones(1, dtype=torch.uint8))
        self.register_buffer("has_range", torch.tensor(False))

    def forward(self, x: Tensor) -> Tensor:
        rounds = bool(self.fake_quant_enabled)
        if bool(self.observer_enabled) and (self.training or not rounds or not bool(self.has_range)):
            self.activation_post_process(x.detach())
            scale, zero_point = self.calculate_qparams()
            if self.scale.numel() != scale.numel():
                self.scale, self.zero_point = scale.clone(), zero_point.to(torch.int32)
            self.scale.copy_(scale)
            self.zero_point.copy_(zero_point)
            self.has_range.fill_(True)
        # Until it has a range, or a scale that was set by hand, there is no grid to round to.
        if not rounds or not (bool(self.has_range) or bool((self.scale != 1).any())):
            return x
        if self.is_per_channel:
            return torch.fake_quantize_per_channel_affine(
                x, self.scale, self.zero_point, self.ch_axis % x.dim(), self.quant_min, self.quant_max
            )
        return torch.fake_quantize_per_tensor_affine(
            x, self.scale, self.zero_point, self.quant_min, self.quant_max
        )

    @torch.jit.export
    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        scale, zero_point = self.activation_post_process.calculate_qparams()
        return scale, zero_point

    @torch.jit.export
    def enable_fake_quant(self, enabled: bool = True) -> None:
        self.fake_quant_enabled.fill_(int(enabled))

    @torch.jit.export
    def disable_fake_quant(self) -> None:
        self.enable_fake_quant(False)

    @torch.jit.export
    def enable_observer(self, enabled: bool = True) -> None:
        self.observer_enabled.fill_(int(enabled))

    @torch.jit.export
    def disable_observer(self) -> None:
        self.enable_observer(False)


def get_default_qat_qconfig(backend: str = "x86", version: int = 1) -> QConfig:
    """The qconfig for ``prepare_qat_jit`` and one of torch's engines. Versions 0 and 1 are the same."""
    if version not in (0, 1):
        raise ConfigError(f"The default training qconfigs have the versions 0 and 1, not {version}.")
    get_default_qconfig(backend)
    # x86 without VNNI needs one factor in 7 bits. Taking that bit from the weights leaves activations
    # to be clipped where kernels clip them anyway, so the result needs no extra clamps.
    weight = FakeQuantize.with_args(
        observer=MovingAveragePerChannelMinMaxObserver,
        dtype=torch.qint8,
        qscheme=torch.per_channel_symmetric,
        reduce_range=registry.find(backend).weight_limits("conv", Scheme.STATIC).saturates,
    )
    return QConfig(FakeQuantize, weight)
