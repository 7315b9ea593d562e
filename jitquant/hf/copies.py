"""Copies a model that the caller has loaded, so that quantizing changes nothing of theirs."""

import copy
from typing import Any

import torch
from torch import nn

from ..passes.errors import ModelError


def in_float32(transformers: Any, model: Any) -> Any:
    """A frozen copy on the CPU. It shares the memory of weights that are float32 there already."""
    cls = type(model)
    is_sentence_model = any(base.__module__.startswith("sentence_transformers.") for base in cls.__mro__)
    if hasattr(model, "script_module"):
        raise ModelError(f"This {cls.__name__} is quantized already. Give the float model.")
    if not isinstance(model, nn.Module) or not (
        is_sentence_model or getattr(transformers, cls.__name__, None) is cls
    ):
        raise ModelError(
            f"A {cls.__name__} is not a model class of transformers or sentence-transformers. Give "
            "a model's name or folder, or give a module of your own to jitquant.quantize."
        )

    def frozen(weight: nn.Parameter) -> nn.Parameter:
        dtype = torch.float32 if weight.is_floating_point() else weight.dtype
        return nn.Parameter(weight.detach().to("cpu", dtype), requires_grad=False)

    clone: Any = copy.deepcopy(model, {id(weight): frozen(weight) for weight in model.parameters()})
    if not is_sentence_model:
        clone.config.architectures, clone.config.dtype = [cls.__name__], torch.float32
    return clone.to("cpu").float().eval()
