"""Reads a model's config and weights from the hub or a folder. No code from its repository ever runs."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from ..passes.errors import ModelError, last_line
from ..runtime.extras import require

# Older checkpoints name classes that have since been renamed.
_RENAMED = {"T5WithLMHeadModel": "T5ForConditionalGeneration"}


def read_json(transformers: Any, name: str, revision: str | None, file: str) -> Any:
    """The content of a JSON file of the model, or None if it has no such file."""
    try:
        found = transformers.utils.cached_file(
            name, file, revision=revision, _raise_exceptions_for_missing_entries=False
        )
    except (OSError, ValueError) as error:
        raise ModelError(
            f"{name} is neither a folder with a config.json nor a model that the hub will serve. Check the "
            f"name, the network, and for a gated model your login. transformers said: {last_line(error)}"
        ) from error
    return None if found is None else json.loads(Path(found).read_bytes())


def load_config(transformers: Any, name: str, revision: str | None, subfolder: str = "") -> Any:
    fields = read_json(transformers, name, revision, Path(subfolder, "config.json").as_posix())
    if fields is None:
        raise ModelError(f"{name} has no config.json. Give a folder that save_pretrained wrote.")
    check_is_float(name, fields)
    if fields.get("model_type") not in transformers.CONFIG_MAPPING and "model_type" in fields:
        raise _unknown(name, f"the model type {fields['model_type']!r}")
    return transformers.AutoConfig.from_pretrained(
        name, subfolder=subfolder, revision=revision, trust_remote_code=False
    )


def check_is_float(name: str, fields: dict[str, Any]) -> None:
    if fields.get("quantization_config"):
        raise ModelError(f"{name} is quantized already. Give the float model that it was made from.")


def _unknown(name: str, what: str) -> ModelError:
    return ModelError(
        f"{name} needs {what}, which this version of transformers does not have, and jitquant never runs a "
        "model's own code. Upgrade transformers, or load it in Python and give it to jitquant.quantize."
    )


def class_of(transformers: Any, name: str, config: Any) -> Any:
    if not config.architectures:
        # timm's checkpoints name no class, though they have a head.
        if config.model_type == "timm_wrapper" and config.num_labels:
            return transformers.TimmWrapperForImageClassification
        return transformers.MODEL_MAPPING[type(config)]
    architecture = _RENAMED.get(config.architectures[0], config.architectures[0])
    cls = getattr(transformers, architecture, None)
    if not (isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)):
        raise _unknown(name, f"the class {architecture!r}")
    return cls


def attention_for(cls: Any, config: Any) -> str:
    # Choose the attention here, as the config could name a kernel to download. A submodel may lack SDPA.
    is_fused = cls._supports_sdpa and not config.sub_configs
    if config.output_attentions and cls.can_generate():
        config.output_attentions = False
    return "sdpa" if is_fused and not config.output_attentions else "eager"


def load_model(transformers: Any, name: str, config: Any, revision: str | None) -> Any:
    cls = class_of(transformers, name, config)
    attention = attention_for(cls, config)
    # A decoder reads no pooler, and only training reads the vector that masks speech.
    unread = ["masked_spec_embed", *(["pooler."] if cls.can_generate() else [])]
    model = with_weights(
        cls,
        name,
        unread,
        config=config,
        dtype=torch.float32,
        attn_implementation=attention,
        revision=revision,
    )
    return model.eval().requires_grad_(False)


def with_weights(cls: Any, name: str, unread: list[str], **options: Any) -> Any:
    with _read_without_mapping():
        model, report = cls.from_pretrained(
            name, trust_remote_code=False, output_loading_info=True, **options
        )
    if missing := sorted(key for key in report["missing_keys"] if not any(part in key for part in unread)):
        raise ModelError(
            f"{name} has no weights for {missing[0]}, so a {cls.__name__} would compute with random ones."
        )
    return model


@contextlib.contextmanager
def _read_without_mapping() -> Iterator[None]:
    """A mapped checkpoint would stay in memory beside its float32 copy until all of it was read."""
    modeling = require("transformers.modeling_utils", "hf")
    original = modeling.safe_open

    def safe_open(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs | ({"backend": "pread"} if "backend" in kwargs else {}))

    with mock.patch.object(modeling, "safe_open", safe_open):
        yield
