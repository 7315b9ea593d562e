"""Functions for ``model.apply``. They go by a module's attributes, as a loaded archive has no classes."""

import torch
from torch import nn

from ..passes.training.flags import FROZEN_STATISTICS
from ..passes.training.simulate import is_fake_quantizer


def enable_fake_quant(module: nn.Module) -> None:
    """Make a fake-quantizer quantize."""
    _switch(module, "enable_fake_quant", flag="fake_quant_enabled", on=True)


def disable_fake_quant(module: nn.Module) -> None:
    """Make a fake-quantizer pass its input through."""
    _switch(module, "disable_fake_quant", flag="fake_quant_enabled", on=False)


def enable_observer(module: nn.Module) -> None:
    """Let a fake-quantizer's range follow the data."""
    _switch(module, "enable_observer", flag="observer_enabled", on=True)


def disable_observer(module: nn.Module) -> None:
    """Freeze a fake-quantizer's range."""
    _switch(module, "disable_observer", flag="observer_enabled", on=False)


def freeze_bn_stats(module: nn.Module) -> None:
    """Make a batch norm use and keep its running statistics, even in training mode."""
    if isinstance(flag := getattr(module, FROZEN_STATISTICS, None), torch.Tensor):
        flag.fill_(True)


def update_bn_stats(module: nn.Module) -> None:
    """Undo ``freeze_bn_stats``."""
    if isinstance(flag := getattr(module, FROZEN_STATISTICS, None), torch.Tensor):
        flag.fill_(False)


def _switch(module: nn.Module, method: str, flag: str, on: bool) -> None:
    if is_fake_quantizer(module):
        # A subclass may have more to do than to set the flag.
        if hasattr(module, method):
            getattr(module, method)()
        else:
            getattr(module, flag).fill_(on)
