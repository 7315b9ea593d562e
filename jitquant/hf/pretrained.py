"""Loads a model with its head, and its tokenizer or processor. No code from its repository ever runs."""

import json
import sys
import tempfile
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import torch

from ..passes.errors import JitquantError, ModelError
from ..runtime.calls import last_line
from ..runtime.extras import require
from .pooling import Pooling, read_pooling

# Older checkpoints name classes that have since been renamed.
_RENAMED = {"T5WithLMHeadModel": "T5ForConditionalGeneration"}


class Medium(Enum):
    TEXT = "text"
    IMAGES = "images"
    AUDIO = "audio"


_MEDIA = {
    "input_ids": Medium.TEXT,
    "pixel_values": Medium.IMAGES,
    "input_features": Medium.AUDIO,
    "input_values": Medium.AUDIO,
}


@dataclass(frozen=True)
class Pretrained:
    """``processor`` makes the model's inputs. ``files`` are what a server needs to load it, by name."""

    name: str
    model: Any
    medium: Medium
    processor: Any
    pooling: Pooling | None
    files: dict[str, bytes]

    @property
    def generates(self) -> bool:
        return self.pooling is None and bool(self.model.can_generate())

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.model.parameters())

    @property
    def most_positions(self) -> int | None:
        """How many tokens the model, or its decoder, was made for."""
        config = self.model.config.get_text_config(decoder=True)
        limits = (getattr(config, name, None) for name in ("max_target_positions", "max_position_embeddings"))
        return next((limit for limit in limits if limit and limit > 0), None)


def load(name: str) -> Pretrained:
    """``name`` is a model's on the hub, or a folder that ``save_pretrained`` wrote."""
    transformers = require("transformers", "hf")
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        return _load(transformers, name)
    except JitquantError:
        raise
    except Exception as error:
        # The hub, the parsers and each model fail with types of their own.
        raise ModelError(f"transformers cannot load {name}: {last_line(error)}") from error


def _load(transformers: Any, name: str) -> Pretrained:
    config = _config(transformers, name)
    pooling = read_pooling(lambda file: _fetch(transformers, name, file))
    model = _model(transformers, name, config, is_pooled=pooling is not None)
    medium = _MEDIA.get(model.main_input_name)
    if medium is None or (hasattr(config, "text_config") and hasattr(config, "vision_config")):
        raise ModelError(
            f"{name} is a {type(model).__name__}, which does not take just text, images or audio. Load it "
            "in Python, and give it to jitquant.quantize with samples."
        )
    parts = []
    if medium is not Medium.TEXT:
        auto = (
            transformers.AutoImageProcessor if medium is Medium.IMAGES else transformers.AutoFeatureExtractor
        )
        parts.append(auto.from_pretrained(name, trust_remote_code=False))
    if medium is Medium.TEXT or model.can_generate() or type(model).__name__.endswith("ForCTC"):
        parts.append(_tokenizer(transformers, name))
    settings = [model.config, *([model.generation_config] if model.can_generate() else [])]
    return Pretrained(name, model, medium, parts[0], pooling, _files_of(parts, settings))


def _config(transformers: Any, name: str) -> Any:
    if Path(name).is_file():
        raise ModelError(f"{name} is a file. With --hf, give a model's name, or the folder that holds it.")
    try:
        file = transformers.utils.cached_file(name, "config.json")
    except (OSError, ValueError) as error:
        raise ModelError(
            f"{name} is neither a folder with a config.json nor a model that the hub will serve. Check the "
            f"name, the network, and for a gated model your login. transformers said: {last_line(error)}"
        ) from error
    if file is None:
        raise ModelError(f"{name} has no config.json. Give a folder that save_pretrained wrote.")
    fields = json.loads(Path(file).read_bytes())
    if fields.get("quantization_config"):
        raise ModelError(f"{name} is quantized already. Give the float model that it was made from.")
    if fields.get("model_type") not in transformers.CONFIG_MAPPING and "model_type" in fields:
        raise _unknown(name, f"the model type {fields['model_type']!r}")
    return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def _unknown(name: str, what: str) -> ModelError:
    return ModelError(
        f"{name} needs {what}, which this version of transformers does not have, and jitquant never runs a "
        "model's own code. Upgrade transformers, or load it in Python and give it to jitquant.quantize."
    )


def _class_of(transformers: Any, name: str, config: Any, is_pooled: bool) -> Any:
    if not config.architectures:
        # timm's checkpoints name no class, though they have a head.
        if config.model_type == "timm_wrapper" and config.num_labels:
            return transformers.TimmWrapperForImageClassification
        return transformers.MODEL_MAPPING[type(config)]
    architecture = _RENAMED.get(config.architectures[0], config.architectures[0])
    cls = getattr(transformers, architecture, None)
    if not (isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)):
        raise _unknown(name, f"the class {architecture!r}")
    # Pooling takes the place of any head.
    return transformers.MODEL_MAPPING[type(config)] if is_pooled and "Encoder" not in architecture else cls


def _model(transformers: Any, name: str, config: Any, is_pooled: bool) -> Any:
    cls = _class_of(transformers, name, config, is_pooled)
    model, report = cls.from_pretrained(
        name,
        config=config,
        dtype=torch.float32,
        # Left open, the config could name a kernel to download. A part of a model may lack the fast one.
        attn_implementation="sdpa" if cls._supports_sdpa and not config.sub_configs else "eager",
        trust_remote_code=False,
        output_loading_info=True,
    )
    # Neither pooling nor a decoder reads a pooler, and only training reads the vector that masks speech.
    unread = ("masked_spec_embed", *(["pooler."] if is_pooled or model.can_generate() else []))
    if missing := sorted(key for key in report["missing_keys"] if not any(part in key for part in unread)):
        raise ModelError(
            f"{name} has no weights for {missing[0]}, so a {cls.__name__} would compute with random ones."
        )
    return model.eval().requires_grad_(False)


def _tokenizer(transformers: Any, name: str) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Where it finds no files, transformers makes one up that knows no words.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise ModelError(f"{name} has no tokenizer. Save one beside the model with its save_pretrained.")
    return tokenizer


def _fetch(transformers: Any, name: str, file: str) -> Path | None:
    found = transformers.utils.cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    return None if found is None else Path(found)


def _files_of(processors: list[Any], configs: list[Any]) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory(prefix="jitquant-") as name:
        folder = Path(name)
        for processor in processors:
            processor.save_pretrained(folder)
        for config, file in zip(configs, ("config.json", "generation_config.json"), strict=False):
            config.to_json_file(folder / file)
        files = sorted(file for file in folder.rglob("*") if file.is_file())
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
