"""Traces a model that runs in one call: an encoder, with its head or its pooling."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.jit import ScriptModule

from .. import tracing
from ..passes import torchscript
from ..passes.errors import ModelError
from ..passes.notices import notify
from . import inputs, omitted
from .inputs import Batch
from .pretrained import Modality, Pretrained

_NO_TOKEN = -1


def trace_encoder(pretrained: Pretrained, batches: Iterable[Batch] | None = None) -> ScriptModule:
    """The calibration ``batches`` show whether an input can be optional."""
    example, pipeline = inputs.example_batch(pretrained), pretrained.pipeline
    if pretrained.modality is Modality.IMAGES:
        return _trace_for_images(pretrained, example)
    if pretrained.modality is Modality.AUDIO:
        return _trace(pretrained, example, {})
    takes_pairs = pipeline is None or pipeline.takes_pairs
    traced = _trace(pretrained, example, omitted.rules_for(pretrained.processor, takes_pairs, batches or ()))
    if pipeline:
        pipeline.check(traced, pretrained.processor)
    return traced


def _trace_for_images(pretrained: Pretrained, square: Batch) -> ScriptModule:
    # If the processor keeps an image's proportions, the trace must not take the sides for equal.
    with contextlib.suppress(ModelError):
        return _trace(pretrained, inputs.example_batch(pretrained, is_square=False), {})
    # Most processors give one size, so a model that traces at only that size is still of use.
    size = list(square["pixel_values"].shape[1:])
    traced = _trace(pretrained, square, {}, size)
    notify(f"{pretrained.name} traces at only one size, so the result takes only images of the shape {size}.")
    return traced


def parameters_of(model: Any) -> list[str]:
    return list(inspect.signature(model.forward).parameters)


def _trace(
    pretrained: Pretrained, batch: Batch, rules: dict[str, omitted.Filler], image_size: Sequence[int] = ()
) -> ScriptModule:
    parameters, pipeline = parameters_of(pretrained.model), pretrained.pipeline
    require_size = torchscript.script(_require_size)
    fillers = {name: omitted.filler(rule, batch["input_ids"]) for name, rule in rules.items()}

    def forward(model: Any, given: Batch) -> Any:
        given = given | {name: fill(given[name], given["input_ids"]) for name, fill in fillers.items()}
        if image_size:
            given["pixel_values"] = require_size(given["pixel_values"], image_size)
        if pipeline:
            return pipeline(model, given)
        with _padding_marked(model, given, pretrained.processor) as given:
            wanted = {name: x for name, x in (given | {"use_cache": False}).items() if name in parameters}
            outputs = model(**wanted, return_dict=True)
        return {name: x for name, x in outputs.items() if name != "past_key_values"}

    # The inputs come in the order of the model's parameters, and then those that it has no use for.
    example = {name: batch[name] for name in ("input_ids", *parameters) if name in batch} | batch
    defaults = {name: torch.tensor(omitted.OMITTED) for name in rules}
    if pipeline and pipeline.skips_prompts:
        example["prompt_length"] = defaults["prompt_length"] = torch.tensor(omitted.OMITTED)
    entry = tracing.EntryPoint(forward, [example], defaults, is_lenient=True)
    return tracing.trace(pretrained.model, {"forward": entry})


@contextlib.contextmanager
def _padding_marked(model: Any, given: Batch, tokenizer: Any) -> Iterator[Batch]:
    """A decoder's classifier finds a text's end by its pad token, which it or its tokenizer may lack."""
    config = model.config.get_text_config()
    own = getattr(config, "pad_token_id", None)
    is_classifier = type(model).__name__.endswith("ForSequenceClassification") and "input_ids" in given
    if not is_classifier or config.is_encoder_decoder or own == tokenizer.pad_token_id:
        yield given
        return
    ids, pad = given["input_ids"], _NO_TOKEN if own is None else own
    with (
        mock.patch.dict(vars(config), pad_token_id=pad),
        model.get_input_embeddings().register_forward_pre_hook(lambda *_: ids),
    ):
        yield given | {"input_ids": ids.masked_fill(given["attention_mask"] == 0, pad)}


def _require_size(images: Tensor, size: list[int]) -> Tensor:
    if list(images.shape[1:]) != size:
        raise ValueError(f"This model was traced for images of the shape {size}, and takes no others.")
    return images
