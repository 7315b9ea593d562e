"""The stand-in for a model of sentence-transformers: the library's class, around one module.

That module prepares text with the library's own code, and the result does the work of all the others.
"""

import functools
import inspect
import math
import threading
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...passes.errors import ConfigError, ModelError
from ...runtime.extras import require
from .. import sentence_models, tokenization
from ..sentence_models import KINDS, Kind
from .base import StandIn
from .stored import Stored

library = require("sentence_transformers", "hf")
_Transformer: Any = require("sentence_transformers.base.modules", "hf").Transformer
_PLAIN_TEXT = {
    "modality_config": {"text": {"method": "forward", "method_output_name": None}},
    "module_output_name": "token_embeddings",
}
# The trace has applied these, so they can only be lowered.
_LIMITS = ("truncate_dim", "max_active_dims")
# A tokenizer keeps the padding and truncation of a call as its state.
_TOKENIZING = threading.RLock()


def build(stored: Stored, folder: Path, traced_kind: str | None) -> Any:
    if not (traced_kind or stored.is_text_classifier):
        raise ConfigError(f"{stored.name} is neither from sentence-transformers nor a text classifier.")
    name = traced_kind or "CrossEncoder"
    if name not in KINDS:
        raise ModelError(f"{stored.name} is a {name}, which this jitquant does not know.")
    settings, with_prompt = stored.json(sentence_models.SETTINGS_FILE), stored.part(folder, "tokenizer")
    module = Quantized(stored, folder, KINDS[name])
    own = {key: settings.get(key) for key in ("similarity_fn_name", *_LIMITS)}
    if name == "CrossEncoder":
        own = {"activation_fn": _activation(stored, settings.get("activation_fn"), module.config)}
    model = _subclass(getattr(library, name))(
        modules=[module],
        device="cpu",
        local_files_only=True,
        prompts=settings.get("prompts"),
        default_prompt_name=settings.get("default_prompt_name"),
        **{key: value for key, value in own.items() if value is not None},
    )
    model._stored = stored
    prompt = model.prompts.get(model.default_prompt_name) or ""
    if traced_kind and sentence_models.INPUT_FILE not in stored.files:
        # An earlier release stored only tokenizers, which serve the default prompt and none.
        module.prompts, module.tasks = ["", prompt], []
    text = tokenization.probe_texts(with_prompt)[0]
    samples = [(text, text) if KINDS[name].takes_pairs else text]
    if (
        module.preprocess(samples, prompt)["input_ids"].tolist()
        != with_prompt(samples, truncation=True).input_ids
    ):
        raise ModelError(f"{stored.name} does not hold all that prepares its text. Quantize the model again.")
    return model.eval()


def _activation(stored: Stored, path: str | None, config: Any) -> nn.Module | None:
    """The library would call whatever these files name under ``torch``, so only a layer is let through."""
    in_config = vars(config).pop("sentence_transformers", {}).get("activation_fn")
    path = path or in_config or vars(config).pop("sbert_ce_default_activation_function", None)
    if path is None:
        return None
    cls = getattr(nn, path.rpartition(".")[2], None) if path.startswith("torch.nn.") else None
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise ModelError(f"{stored.name} asks for the activation {path!r}, which is no layer of torch.nn.")
    return cls()


@functools.cache
def _subclass(original: Any) -> Any:
    members: dict[str, Any] = {"__module__": __name__, "set_pooling_include_prompt": _refuse_pooling}
    if hasattr(original, "encode"):
        signature = inspect.signature(original.encode)

        @functools.wraps(original.encode)
        def encode(self: Any, *args: Any, **kwargs: Any) -> Any:
            _check_encode(self, signature.bind_partial(self, *args, **kwargs).arguments)
            return original.encode(self, *args, **kwargs)

        members["encode"] = encode
    return type(original.__name__, (StandIn, original), members)


def _refuse_pooling(*_: Any, **__: Any) -> None:
    raise ConfigError("Pooling is a part of a quantized model. Change the float one, and quantize again.")


def _check_encode(model: Any, given: dict[str, Any]) -> None:
    if given.get("output_value") == "token_embeddings":
        raise ConfigError("A quantized model gives no token_embeddings, as pooling is a part of it.")
    settings = model._stored.json(sentence_models.SETTINGS_FILE)
    for name in _LIMITS:
        if (most := settings.get(name)) and (given.get(name) or getattr(model, name) or math.inf) > most:
            raise ConfigError(f"This model was quantized with a {name} of {most}, and cannot give more.")


def _tokenizer_folder(folder: Path) -> Path:
    """Rearrange the files, and give the folder of a tokenizer that adds no prompt and no chat template."""
    if files := list(folder.glob(f"{sentence_models.CHAT_PREFIX}*")):
        (folder := folder / "original").mkdir()
        for file in files:
            file.rename(folder / file.name.removeprefix(sentence_models.CHAT_PREFIX))
    elif (plain := folder / sentence_models.PLAIN_TOKENIZER_FILE).exists():
        plain.replace(folder / "tokenizer.json")
    return folder


class _NoLayers(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config


class Quantized(_Transformer):  # type: ignore[misc]
    """It serves only these ``prompts`` and ``tasks``, where they are not None."""

    def __init__(self, stored: Stored, folder: Path, kind: Kind) -> None:
        described = stored.json(sentence_models.INPUT_FILE)
        settings = described.get("settings", {})
        self._config = stored.config(folder)
        super().__init__(
            str(_tokenizer_folder(folder)),
            processor_kwargs={"local_files_only": True, "trust_remote_code": False},
            unpad_inputs=False,
            **_PLAIN_TEXT | {key: settings[key] for key in sentence_models.INPUT_SETTINGS if key in settings},
        )
        self._stored, self._kind, self._inputs = stored, kind, stored.inputs
        self.prompts: list[str] | None = None
        self.tasks: list[str] | None = described.get("tasks")
        scores = self(self.preprocess([("a", "text") if kind.takes_pairs else "a text"]))[kind.feature]
        self.width = scores[0].numel()
        if kind.takes_pairs and self.config.num_labels != self.width:
            self.config.num_labels = self.width

    def _load_config(self, *_: Any, **__: Any) -> tuple[Any, bool]:
        return self._config, False

    def _load_model(self, *_: Any, **__: Any) -> nn.Module:
        return _NoLayers(self._config)

    def get_embedding_dimension(self) -> int:
        return int(self.width)

    def preprocess(self, inputs: list[Any], prompt: str | None = None, **options: Any) -> Any:
        task = options.get("task")
        if self.tasks and task is not None and task not in self.tasks:
            raise ConfigError(
                f"This model was quantized along its route {self.tasks[0]!r}, and not {task!r}."
            )
        if self.prompts is not None and (task is not None or (prompt or "") not in self.prompts):
            raise ConfigError(
                f"An earlier release saved {self._stored.name} without what other prompts and tasks need. "
                "Quantize the model again."
            )
        with _TOKENIZING:
            return super().preprocess(inputs, prompt, **options)

    def forward(self, features: Any, **_: Any) -> Any:
        inputs = {name: features[name] for name in self._inputs if name in features}
        if "prompt_length" in self._inputs:
            inputs["prompt_length"] = torch.as_tensor(features.get("prompt_length", 0))
        features[self._kind.feature] = self._stored.module(**inputs)[self._kind.output]
        return features
