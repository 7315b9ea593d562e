"""Loads a model with its head, and its tokenizer or processor."""

import contextlib
import copy
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..passes.errors import ConfigError, JitquantError, ModelError, last_line
from ..runtime.extras import require
from . import checkpoints, copies, sentence_models, tokenization
from .pretrained import MODALITIES, PROCESSOR_PARTS, Modality, Pretrained, most_positions_of
from .sentence_models import Pipeline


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
            checkpoints.check_is_float(name, model.config.to_dict())
            model.set_attn_implementation(checkpoints.attention_for(type(model), model.config))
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
    read = functools.partial(checkpoints.read_json, transformers, name, revision)
    if steps := sentence_models.steps_of(read):
        return _with_tokenizer(name, _load_pipeline(transformers, name, revision, read, steps[0]), processor)
    model = checkpoints.load_model(
        transformers, name, checkpoints.load_config(transformers, name, revision), revision
    )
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
    positions = most_positions_of(model, of_decoder=False)
    if model.main_input_name != "input_ids":
        return None
    if model.can_generate():
        return positions if model.config.is_encoder_decoder else None
    return tokenization.limit_of(tokenizer, positions)


def _load_pipeline(
    transformers: Any, name: str, revision: str | None, read: sentence_models.Read, first: Any
) -> Pipeline:
    if sentence_models.is_encoder(first):
        checkpoints.load_config(transformers, name, revision, first["path"])
    pipeline = sentence_models.load(name, read, revision)
    model = pipeline.root
    if pipeline.has_encoder:
        # sentence-transformers does not say which weights it missed. Pooling reads no pooler.
        options = {"config": model.config, "subfolder": first["path"], "dtype": "auto", "revision": revision}
        checkpoints.with_weights(
            type(model), name, ["pooler."] if model.base_model is model else [], **options
        )
    return pipeline


def _with_tokenizer(name: str, pipeline: Pipeline, processor: Any) -> Pretrained:
    if processor is not None:
        raise ConfigError(
            f"{name} is from sentence-transformers, and has its tokenizer. Leave out processor."
        )
    model = pipeline.root
    configs = {} if model.config is None else {"config.json": model.config}
    limit = tokenization.limit_of(pipeline.tokenizer, most_positions_of(model, of_decoder=False))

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
