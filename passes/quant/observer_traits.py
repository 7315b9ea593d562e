"""Reads the settings of a scripted observer. It is duck-typed, so torch's work as well as ours."""

import torch
from torch.jit import ScriptModule

from ..ir import types

# TorchScript spells a qscheme as its index in c10::QScheme.
_AFFINE, _SYMMETRIC = (0, 1), (2, 3)
_PER_CHANNEL = (1, 3, types.FLOAT_QPARAMS)


def dtype(observer: ScriptModule | None) -> torch.dtype | None:
    return types.dtype_of_code(getattr(observer, "dtype", -1))


def is_signed(observer: ScriptModule | None) -> bool:
    return dtype(observer) in (torch.qint8, torch.int8)


def is_symmetric(observer: ScriptModule | None) -> bool:
    return getattr(observer, "qscheme", None) in _SYMMETRIC


def is_affine(observer: ScriptModule | None) -> bool:
    return getattr(observer, "qscheme", None) in _AFFINE


def channel_axis(observer: ScriptModule | None) -> int | None:
    """The axis along which scales differ, which may be negative, or None for one scale."""
    is_per_channel = getattr(observer, "qscheme", _PER_CHANNEL[0]) in _PER_CHANNEL
    return getattr(observer, "ch_axis", None) if is_per_channel else None
