"""The module that simulates quantization, and the default qconfigs made of it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..observers import (
    FixedQParamsObserver,
    MovingAverageMinMaxObserver,
    MovingAveragePerChannelMinMaxObserver,
    Observer,
)
from ..observers.base import PER_CHANNEL, flat
from ..passes.errors import ConfigError
from ..passes.quant.precision import Scheme
from ..passes.quant.qparams import SMALLEST_SCALE
from ..passes.targets import registry
from ..passes.training.flags import round_if
from ..qconfig import QConfig, get_default_qconfig

_BRANCHLESS = (MovingAverageMinMaxObserver, MovingAveragePerChannelMinMaxObserver, FixedQParamsObserver)


class FakeQuantize(Observer):
    """Quantizes and dequantizes a tensor as 8-bit kernels will. Gradients pass where it does not clip.

    ``observer(**arguments)`` chooses the range. In evaluation mode the range is frozen, so that test data
    does not move it. The exceptions are when there is no range yet, and when fake quantization is disabled.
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
        self.is_branchless = type(inner) in _BRANCHLESS
        # The moving-average update gives such qparams too. Any others need a call of calculate_qparams.
        self.has_default_rule = (
            type(self).calculate_qparams is FakeQuantize.calculate_qparams
            and inner.qscheme in (torch.per_tensor_affine, torch.per_channel_symmetric)
            and self.is_branchless
            and getattr(inner, "eps", None) == SMALLEST_SCALE
        )
        self.least_scale = SMALLEST_SCALE
        self.register_buffer("scale", torch.ones(1))
        self.register_buffer("zero_point", torch.zeros(1, dtype=torch.int32))
        self.register_buffer("fake_quant_enabled", torch.ones(1, dtype=torch.int64))
        self.register_buffer("observer_enabled", torch.ones(1, dtype=torch.int64))
        self.register_buffer("has_range", torch.tensor(False))

    def forward(self, x: Tensor) -> Tensor:
        if self.training and not x.is_cpu and self._can_go_branchless(x) and not torch.jit.is_tracing():
            self._observe_branchless(x.detach())
            return self._round_branchless(x)
        # On the CPU a branch is free and saves work. Conversion folds these, with the switches constant.
        rounds = bool(self.fake_quant_enabled)
        if bool(self.observer_enabled) and (self.training or not rounds or not bool(self.has_range)):
            self.activation_post_process(x.detach())
            scale, zero_point = self.calculate_qparams()
            if self.scale.numel() != scale.numel():
                self.scale, self.zero_point = scale.clone(), zero_point.to(torch.int32)
            self.scale.copy_(scale)
            self.zero_point.copy_(zero_point)
            self.has_range.fill_(True)
        # Until it has a range, or a scale that was set by hand, there are no qparams to quantize with.
        if not rounds or not (bool(self.has_range) or bool((self.scale != 1).any())):
            return x
        if self.is_per_channel:
            return torch.fake_quantize_per_channel_affine(
                x, self.scale, self.zero_point, self.ch_axis % x.dim(), self.quant_min, self.quant_max
            )
        return torch.fake_quantize_per_tensor_affine(
            x, self.scale, self.zero_point, self.quant_min, self.quant_max
        )

    def _can_go_branchless(self, x: Tensor) -> bool:
        """A branch on a switch would wait for the GPU, so training hands the switches to kernels instead."""
        if hasattr(self.activation_post_process, "min_val"):
            # The first call gives the buffers of a per-channel quantizer their shapes.
            least = self.activation_post_process.min_val
            if self.is_per_channel and least.size() != self.scale.size():
                return False
        return self.is_branchless and x.numel() > 0

    def _observe_branchless(self, x: Tensor) -> None:
        if hasattr(self.activation_post_process, "averaging_constant"):
            observer = self.activation_post_process
            # Every range holds zero, so this leaves out what is not finite.
            values, rate = x.nan_to_num(0.0, 0.0, 0.0), float(observer.averaging_constant)
            if self.is_per_channel:
                self._average_channels(values, observer.min_val, observer.max_val, rate)
            else:
                self._average_tensor(values, observer.min_val, observer.max_val, rate)
        if not self.has_default_rule:
            scale, zero_point = self.calculate_qparams()
            observes = self.observer_enabled != 0
            torch.where(observes, scale.float(), self.scale, out=self.scale)
            torch.where(observes, zero_point.int(), self.zero_point, out=self.zero_point)
        if not self.is_per_channel:
            self.has_range.logical_or_(self.observer_enabled[0])

    def _average_tensor(self, x: Tensor, least: Tensor, most: Tensor, rate: float) -> None:
        """Move the range, and set affine qparams. The kernel also quantizes, so it gets only min and max."""
        low, high = torch.aminmax(flat(x))
        ends, on = torch.stack([low, high]).float(), self.observer_enabled
        torch.fused_moving_avg_obs_fake_quant(
            ends, on, on, least, most, self.scale, self.zero_point, rate, self.quant_min, self.quant_max, 0
        )

    def _average_channels(self, x: Tensor, least: Tensor, most: Tensor, rate: float) -> None:
        """Move the ranges, and set symmetric scales. Torch's fused kernel would wait for the GPU here."""
        rows, on = x.movedim(self.ch_axis, 0).reshape(x.size(self.ch_axis), -1), self.observer_enabled.float()
        low, high = torch.aminmax(rows.float(), dim=1)
        weight = on * rate
        half_span = torch.maximum(-least.lerp_(low, weight), most.lerp_(high, weight))
        self.scale.lerp_(
            half_span.div_((self.quant_max - self.quant_min) / 2).clamp_(min=self.least_scale), on
        )

    def _round_branchless(self, x: Tensor) -> Tensor:
        if self.is_per_channel:
            # Torch would read integer zero points on the host, to check them.
            rounded = torch.fake_quantize_per_channel_affine(
                x, self.scale, self.zero_point.float(), self.ch_axis % x.dim(), self.quant_min, self.quant_max
            )
            return torch.where(self.fake_quant_enabled != 0, rounded, x)
        rounds = self.fake_quant_enabled * torch.logical_or(self.has_range, self.scale != 1)
        return round_if(x, rounds, self.scale, self.zero_point, self.quant_min, self.quant_max)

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
    # x86 without VNNI needs one operand in 7 bits. Taking that bit from the weights leaves activations
    # to be clipped where kernels clip them anyway, so the result needs no extra clamps.
    weight = FakeQuantize.with_args(
        observer=MovingAveragePerChannelMinMaxObserver,
        dtype=torch.qint8,
        qscheme=torch.per_channel_symmetric,
        reduce_range=registry.find(backend).weight_limits("conv", Scheme.STATIC).saturates,
    )
    return QConfig(FakeQuantize, weight)
