"""Traces a model that answers in one call: an encoder, with its head or its pooling."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.jit import ScriptModule

from .. import tracing
from ..passes import torchscript
from ..passes.errors import ModelError
from ..passes.notices import notify
from . import inputs
from .inputs import Batch
from .pretrained import Medium, Pretrained

# What these are if the caller leaves them out. A tensor, unlike None, is a default that Triton can load.
_DEFAULTS = {"attention_mask": 1, "token_type_ids": 0}
_LEAN = {"use_cache": False, "output_attentions": False, "output_hidden_states": False}


def trace_encoder(pretrained: Pretrained) -> ScriptModule:
    example = _in_order(pretrained, inputs.made_up(pretrained))
    try:
        return _trace(pretrained, example, None)
    except ModelError:
        if pretrained.medium is not Medium.IMAGES:
            raise
    # Its processor mostly gives one size, so a model that traces at only that size is still of use.
    size = list(example["pixel_values"].shape[1:])
    traced = _trace(pretrained, example, size)
    notify(f"{pretrained.name} traces at only one size, so the result takes only images of the shape {size}.")
    return traced


def _in_order(pretrained: Pretrained, batch: Batch) -> Batch:
    """The inputs in the order of the model's parameters, and then those that it has no use for."""
    return {name: batch[name] for name in parameters_of(pretrained.model) if name in batch} | batch


def parameters_of(model: Any) -> list[str]:
    return list(inspect.signature(model.forward).parameters)


def _trace(pretrained: Pretrained, example: Batch, image_size: list[int] | None) -> ScriptModule:
    optional = [name for name in _DEFAULTS if name in example and pretrained.medium is Medium.TEXT]
    parameters = parameters_of(pretrained.model)
    require_size = torchscript.script(_require_size)

    def forward(model: Any, given: Batch) -> Batch:
        given = given | {name: given[name].expand_as(given["input_ids"]) for name in optional}
        if image_size:
            given["pixel_values"] = require_size(given["pixel_values"], image_size)
        wanted = {name: x for name, x in (given | _LEAN).items() if name in parameters}
        outputs = model(**wanted, return_dict=True)
        if pretrained.pooling:
            return {"sentence_embedding": pretrained.pooling(outputs[0], given["attention_mask"])}
        # A head's model may also give what the head was computed from.
        answers = {name: x for name, x in outputs.items() if name.endswith(("logits", "boxes", "masks"))}
        return answers or {name: x for name, x in outputs.items() if isinstance(x, Tensor)}

    defaults = {name: torch.tensor(_DEFAULTS[name]) for name in optional}
    entry = tracing.Entry(forward, [example], defaults, is_lenient=True)
    return tracing.trace(pretrained.model, {"forward": entry})


def _require_size(images: Tensor, size: list[int]) -> Tensor:
    if list(images.shape[1:]) != size:
        raise ValueError(f"This model was traced for images of the shape {size}, and takes no others.")
    return images
