"""Loads a model with its head, and its tokenizer or processor. No code from its repository ever runs."""

import contextlib
import copy
import functools
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from ..passes.errors import ConfigError, JitquantError, ModelError, last_line
from ..runtime.extras import require
from . import copies, sentence_models, tokenization
from .sentence_models import Pipeline

# Older checkpoints name classes that have since been renamed.
_RENAMED = {"T5WithLMHeadModel": "T5ForConditionalGeneration"}


class Modality(Enum):
    TEXT = "text"
    IMAGES = "images"
    AUDIO = "audio"


MODALITIES = {
    "input_ids": Modality.TEXT,
    "pixel_values": Modality.IMAGES,
    "input_features": Modality.AUDIO,
    "input_values": Modality.AUDIO,
}


# The class that loads each part of a processor, and the class that all such parts derive from.
PROCESSOR_PARTS = {
    "tokenizer": ("AutoTokenizer", "PreTrainedTokenizerBase"),
    "image_processor": ("AutoImageProcessor", "ImageProcessingMixin"),
    "feature_extractor": ("AutoFeatureExtractor", "FeatureExtractionMixin"),
}


@dataclass(frozen=True)
class Pretrained:
    """``processor`` makes the model's inputs. ``files`` are what a server needs to load it, by name.

    A sentence-transformers model has a ``pipeline``, which runs ``model`` and the modules after it.
    """

    name: str
    model: Any
    modality: Modality
    processor: Any
    pipeline: Pipeline | None
    files: dict[str, bytes]

    @property
    def generates(self) -> bool:
        return self.pipeline is None and bool(self.model.can_generate())

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.model.parameters())

    @property
    def most_positions(self) -> int | None:
        """How many tokens the model, or its decoder, was made for."""
        return _most_positions(self.model, of_decoder=True)


def _most_positions(model: Any, of_decoder: bool) -> int | None:
    if model.config is None:
        return None
    has_own_encoder = not of_decoder and "encoder" in model.config.sub_configs
    config = model.config.encoder if has_own_encoder else model.config.get_text_config(decoder=True)
    first = "max_target_positions" if of_decoder else "max_encoder_position_embeddings"
    limits = (getattr(config, name, None) for name in (first, "max_position_embeddings"))
    limit: int | None = next((limit for limit in limits if limit and limit > 0), None)
    for path, layer in model.named_modules():
        # Some models start their positions after the padding index.
        if path.endswith("position_embeddings") and getattr(layer, "num_embeddings", 0) == limit:
            return int(layer.num_embeddings - (0 if layer.padding_idx is None else layer.padding_idx + 1))
    return limit


def load(source: Any, revision: str | None = None, processor: Any = None) -> Pretrained:
    """``source`` is a model's name on the hub, a folder that ``save_pretrained`` wrote, or a loaded model.

    A ``processor`` takes the place of the model's own.
    """
    transformers = require("transformers", "hf")
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    is_named = isinstance(source, str | Path)
    name = str(source) if is_named else f"this {type(source).__name__}"
    if revision is not None and (not is_named or Path(name).exists()):
        raise ConfigError(f"A revision goes with a name on the hub, and {name} is not one.")
    with library_errors(name):
        if is_named:
            return _load(transformers, name, revision, processor)
        model = copies.in_float32(transformers, source)
        if isinstance(model, transformers.PreTrainedModel):
            _check_is_float(name, model.config.to_dict())
            model.set_attn_implementation(_attention_for(type(model), model.config))
            return _with_processor(transformers, name, model, processor or model.name_or_path, None)
        return _with_tokenizer(name, sentence_models.pipeline_of(name, model), processor)


@contextlib.contextmanager
def library_errors(name: str) -> Iterator[None]:
    try:
        yield
    except JitquantError:
        raise
    except Exception as error:
        # The hub, the parsers and each model fail with types of their own.
        raise ModelError(f"Hugging Face's libraries cannot load {name}: {last_line(error)}") from error


def _load(transformers: Any, name: str, revision: str | None, processor: Any) -> Pretrained:
    if Path(name).is_file():
        raise ModelError(f"{name} is a file. With --hf, give a model's name, or the folder that holds it.")
    read = functools.partial(_read, transformers, name, revision)
    if steps := sentence_models.steps_of(read):
        return _with_tokenizer(name, _load_pipeline(transformers, name, revision, read, steps[0]), processor)
    model = _model(transformers, name, _config(transformers, name, revision), revision)
    return _with_processor(transformers, name, model, processor or name, None if processor else revision)


def _with_processor(transformers: Any, name: str, model: Any, given: Any, revision: str | None) -> Pretrained:
    """``given`` is the processor, or where to load it from."""
    config = model.config
    modality = MODALITIES.get(model.main_input_name)
    if modality is None or (hasattr(config, "text_config") and hasattr(config, "vision_config")):
        raise ModelError(
            f"{name} is a {type(model).__name__}, which does not take just text, images or audio. Load it "
            "in Python, and give it to jitquant.quantize with samples."
        )
    part = functools.partial(_part_of, transformers, name, given, revision)
    parts = []
    if modality is not Modality.TEXT:
        parts.append(part("image_processor" if modality is Modality.IMAGES else "feature_extractor"))
    if modality is Modality.TEXT or model.can_generate() or type(model).__name__.endswith("ForCTC"):
        tokenizer = part("tokenizer")
        tokenization.check_has_words(name, tokenizer)
        tokenization.ensure_padding(tokenizer, config)
        parts.append(tokenization.configured(tokenizer, _truncation_length(model, tokenizer)))
    configs = {"config.json": config}
    if model.can_generate():
        configs["generation_config.json"] = model.generation_config
    return Pretrained(name, model, modality, parts[0], None, tokenization.files_of(parts, configs))


def _part_of(transformers: Any, name: str, given: Any, revision: str | None, part: str) -> Any:
    auto, base = (getattr(transformers, cls) for cls in PROCESSOR_PARTS[part])
    if given and isinstance(given, str | Path):
        return auto.from_pretrained(given, revision=revision, trust_remote_code=False)
    if not isinstance(found := getattr(given, part, given), base):
        raise ConfigError(f"The result stores the {part.replace('_', ' ')} of {name}. Pass it as processor.")
    return copy.deepcopy(found)


def _truncation_length(model: Any, tokenizer: Any) -> int | None:
    """The stored tokenizer's truncation length. A prompt has none, nor does an encoder without a limit."""
    positions = _most_positions(model, of_decoder=False)
    if model.main_input_name != "input_ids":
        return None
    if model.can_generate():
        return positions if model.config.is_encoder_decoder else None
    return tokenization.limit_of(tokenizer, positions)


def _load_pipeline(
    transformers: Any, name: str, revision: str | None, read: sentence_models.Read, first: Any
) -> Pipeline:
    if sentence_models.is_encoder(first):
        _config(transformers, name, revision, first["path"])
    pipeline = sentence_models.load(name, read, revision)
    model = pipeline.root
    if pipeline.has_encoder:
        # sentence-transformers does not say which weights it missed. Pooling reads no pooler.
        options = {"config": model.config, "subfolder": first["path"], "dtype": "auto", "revision": revision}
        _with_weights(type(model), name, ["pooler."] if model.base_model is model else [], **options)
    return pipeline


def _with_tokenizer(name: str, pipeline: Pipeline, processor: Any) -> Pretrained:
    if processor is not None:
        raise ConfigError(
            f"{name} is from sentence-transformers, and has its tokenizer. Leave out processor."
        )
    model = pipeline.root
    configs = {} if model.config is None else {"config.json": model.config}
    limit = tokenization.limit_of(pipeline.tokenizer, _most_positions(model, of_decoder=False))

    def tokenizer_with(prompt: str) -> Any:
        original = functools.partial(pipeline.token_ids, prompt=prompt)
        return tokenization.equivalent_tokenizer(
            name, pipeline.tokenizer, limit, configs, original, prompt, pipeline.takes_pairs
        )

    tokenizer = tokenizer_with(pipeline.prompt)
    files = tokenization.files_of([tokenizer], configs) | pipeline.files()
    if pipeline.prompt:
        files[sentence_models.PLAIN_TOKENIZER_FILE] = tokenizer_with("").backend_tokenizer.to_str().encode()
    return Pretrained(name, model, Modality.TEXT, tokenizer, pipeline, files)


def _read(transformers: Any, name: str, revision: str | None, file: str) -> Any:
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


def _config(transformers: Any, name: str, revision: str | None, subfolder: str = "") -> Any:
    fields = _read(transformers, name, revision, Path(subfolder, "config.json").as_posix())
    if fields is None:
        raise ModelError(f"{name} has no config.json. Give a folder that save_pretrained wrote.")
    _check_is_float(name, fields)
    if fields.get("model_type") not in transformers.CONFIG_MAPPING and "model_type" in fields:
        raise _unknown(name, f"the model type {fields['model_type']!r}")
    return transformers.AutoConfig.from_pretrained(
        name, subfolder=subfolder, revision=revision, trust_remote_code=False
    )


def _check_is_float(name: str, fields: dict[str, Any]) -> None:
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


def _attention_for(cls: Any, config: Any) -> str:
    # Choose the attention here, as the config could name a kernel to download. A submodel may lack SDPA.
    is_fused = cls._supports_sdpa and not config.sub_configs
    if config.output_attentions and cls.can_generate():
        config.output_attentions = False
    return "sdpa" if is_fused and not config.output_attentions else "eager"


def _model(transformers: Any, name: str, config: Any, revision: str | None) -> Any:
    cls = class_of(transformers, name, config)
    attention = _attention_for(cls, config)
    # A decoder reads no pooler, and only training reads the vector that masks speech.
    unread = ["masked_spec_embed", *(["pooler."] if cls.can_generate() else [])]
    model = _with_weights(
        cls,
        name,
        unread,
        config=config,
        dtype=torch.float32,
        attn_implementation=attention,
        revision=revision,
    )
    return model.eval().requires_grad_(False)


def _with_weights(cls: Any, name: str, unread: list[str], **options: Any) -> Any:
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
