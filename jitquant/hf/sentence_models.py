"""Loads and runs a sentence-transformers model with that library, so that its own modules are traced."""

import contextlib
import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from ..metrics import thresholds
from ..passes.errors import ModelError
from ..passes.measure.noise import Noise
from ..passes.notices import notify
from ..runtime.extras import require
from . import tokenization

Batch = dict[str, Tensor]
# Gives the content of one of the model's JSON files, or None.
Read = Callable[[str], Any]

SETTINGS_FILE = "config_sentence_transformers.json"
PLAIN_TOKENIZER_FILE = "tokenizer_without_prompt.json"
# How the library turns text into this model's input, and the tasks of ``encode`` that the trace serves.
INPUT_FILE = "jitquant_sentence_input.json"
# Starts the names of the files of the model's own tokenizer, if texts go through its chat template.
CHAT_PREFIX = "original."
INPUT_SETTINGS = (
    "transformer_task", "modality_config", "module_output_name", "processing_kwargs", "query_length",
    "document_length", "do_lower_case",
)  # fmt: skip
_ONE_CHUNK = 2**30
# A model's own files could otherwise name a kernel to download, or ask for a pickle to be run.
_LOADING = {"dtype": torch.float32, "attn_implementation": None, "use_kernels": False, "weights_only": True}


class Kind(NamedTuple):
    """The modules store their result under ``feature``, and the traced model returns it as ``output``."""

    feature: str
    output: str
    method: str
    options: dict[str, Any]
    takes_pairs: bool = False


KINDS = {
    "SentenceTransformer": Kind("sentence_embedding", "sentence_embedding", "encode", {}),
    "SparseEncoder": Kind(
        "sentence_embedding", "sentence_embedding", "encode", {"convert_to_sparse_tensor": False}
    ),
    "CrossEncoder": Kind("scores", "logits", "predict", {"activation_fn": nn.Identity()}, takes_pairs=True),
}


class Pipeline:
    """A model's modules. ``root`` is the one to trace, so the paths of layers start from it."""

    def __init__(self, name: str, modules: Any, kind: Kind) -> None:
        self._name, self._modules, self._kind = name, modules, kind
        self.takes_pairs = kind.takes_pairs
        self.has_encoder = hasattr(modules[0], "auto_model")
        self.root = modules[0].auto_model if self.has_encoder else modules
        self.tokenizer = _tokenizer_of(name, modules)
        self.prompt: str = modules.prompts.get(modules.default_prompt_name) or ""
        self.skips_prompts = bool(_skipping_prompts(modules))
        self._texts = tokenization.probe_texts(self.tokenizer)
        features = modules.preprocess(self._samples(self._texts))
        self._constants = {key: value for key, value in features.items() if not isinstance(value, Tensor)}
        self._takes_bags = "offsets" in features
        prompts = set(filter(None, modules.prompts.values())) if self.skips_prompts else set()
        self._prompt_prefixes = sorted(self._prompt_prefix(prompt) for prompt in prompts)

    def files(self) -> dict[str, bytes]:
        """What it takes to call the result as the library's own class."""
        first = _input_module(self._modules)
        own = first.get_config_dict() | {"do_lower_case": getattr(first, "do_lower_case", False)}
        settings = {name: own[name] for name in INPUT_SETTINGS if name in own}
        routes = [module.default_route for module in self._modules if _has_several_routes(module)]
        contents = {
            SETTINGS_FILE: self._modules._get_model_config(),
            INPUT_FILE: {"settings": settings, "tasks": routes or None},
        }
        files = {name: json.dumps(content).encode() for name, content in contents.items()}
        if "message" in first.modalities:
            chat = tokenization.files_of([self.tokenizer], {})
            files |= {CHAT_PREFIX + name: content for name, content in chat.items()}
        return files

    def _samples(self, texts: list[str]) -> list[Any]:
        return [(text, self._texts[0]) for text in texts] if self.takes_pairs else list(texts)

    def token_ids(self, sample: Any, prompt: str) -> list[int]:
        """What the library gives its modules for one text or pair."""
        ids: list[int] = self._modules.preprocess([sample], prompt=prompt)["input_ids"].flatten().tolist()
        return ids

    def _prompt_prefix(self, prompt: str) -> tuple[list[int], int]:
        """The tokens that start each text with this prompt, and how many the pooling leaves out."""
        # The prompt's last token may merge with the text's first.
        rows = [self.token_ids("", prompt.rstrip()), *(self.token_ids(text, prompt) for text in self._texts)]
        length = self._modules.preprocess(self._texts, prompt=prompt).get("prompt_length", 0)
        shared = itertools.takewhile(lambda ids: len(set(ids)) == 1, zip(*rows, strict=False))
        return [ids[0] for ids in shared][:length], length

    def __call__(self, root: nn.Module, given: Batch) -> Batch:
        """Run the modules, with this copy of ``root`` in the place of their own."""
        features = self._constants | given
        mask = given["attention_mask"]
        if self._takes_bags:
            lengths = mask.sum(1)
            features |= {"input_ids": given["input_ids"][mask != 0], "offsets": lengths.cumsum(0) - lengths}
        modules: Any = self._modules if self.has_encoder else root
        with contextlib.ExitStack() as patches:
            if self.has_encoder:
                patches.enter_context(mock.patch.dict(modules[0]._modules, model=root))
            for module in modules:
                patches.enter_context(module.register_forward_hook(_cast_embedding))
            if self.skips_prompts:
                # The library takes one length for the batch, as a Python number, which a trace would fix.
                pooled, features["prompt_length"] = self._after_prompts(given), 1
                for pooling in _skipping_prompts(modules):
                    patches.enter_context(
                        mock.patch.object(pooling, "_exclude_prompt_from_mask", lambda *_: pooled)
                    )
            output = modules(features)[self._kind.feature]
        if width := getattr(modules, "truncate_dim", None):
            output = output[..., :width]
        return {self._kind.output: output}

    def _after_prompts(self, given: Batch) -> Tensor:
        """The mask without each text's prompt. A negative ``prompt_length`` stands for a known prompt's."""
        ids, mask, stated = given["input_ids"], given["attention_mask"], given["prompt_length"].reshape(-1, 1)
        counts = mask.long().cumsum(1)
        lengths = torch.zeros_like(ids[:, :1])
        # They are sorted, so a prompt comes after any other that it starts with.
        for prefix, length in self._prompt_prefixes:
            wanted = torch.tensor([-1, *prefix, -1])[counts.clamp(max=len(prefix) + 1)]
            matches = ((ids == wanted) & (mask != 0)).sum(1, keepdim=True)
            lengths = lengths.masked_fill(matches == len(prefix), length)
        return mask * (counts > torch.where(stated < 0, lengths, stated))

    def check(self, traced: Callable[..., Batch], tokenizer: Any) -> None:
        """Raise unless the trace, fed by the stored tokenizer, gives what the library's own call does."""
        samples = self._samples(self._texts)
        batches = {self.prompt: tokenizer(samples, padding=True, truncation=True, return_tensors="pt")}
        if self.skips_prompts:
            for prompt in filter(None, self._modules.prompts.values()):
                batches.setdefault(prompt, self._modules.preprocess(samples, prompt=prompt))
        method = getattr(self._modules, self._kind.method)
        options = {"convert_to_tensor": True, "show_progress_bar": False, **self._kind.options}
        for prompt, batch in batches.items():
            expected = method(samples, prompt=prompt, **options).flatten()
            with torch.no_grad():
                tensors = {name: x for name, x in batch.items() if isinstance(x, Tensor)}
                actual = traced(**tensors)[self._kind.output].flatten()
            if expected.shape != actual.shape or Noise.between(expected, actual).sqnr < thresholds.SAME_MODEL:
                raise ModelError(
                    f"A trace of the modules of {self._name} does not give what {self._kind.method} gives "
                    "in sentence-transformers. Load it in Python, and give a module to jitquant.quantize."
                )


def _cast_embedding(_: nn.Module, __: Any, features: Batch) -> None:
    """Torch's ONNX exporter loses the dtype after a squeeze or an embedding bag. The cast is a no-op."""
    if "sentence_embedding" in features:
        features["sentence_embedding"] = features["sentence_embedding"].float()


def _skipping_prompts(modules: nn.Module) -> list[nn.Module]:
    return [module for module in modules.modules() if not getattr(module, "include_prompt", True)]


def _default_route(module: Any) -> Any:
    route = getattr(module, "default_route", None)
    return None if route is None else module.sub_modules[route]


def _has_several_routes(module: Any) -> bool:
    return bool(_default_route(module)) and len(module.sub_modules) > 1


def _input_module(modules: Any) -> Any:
    return (_default_route(modules[0]) or modules)[0]


def _tokenizer_of(name: str, modules: Any) -> Any:
    first = _input_module(modules)
    transformers, tokenizer = require("transformers", "hf"), getattr(first, "tokenizer", None)
    if isinstance(tokenizer, require("tokenizers", "hf").Tokenizer):
        limit = (tokenizer.truncation or {}).get("max_length")
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_max_length=limit)
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase) or "image" in modules.modalities:
        raise ModelError(
            f"{name} starts with a {type(first).__name__}, which does not take just the tokens of a Hugging "
            "Face tokenizer. Load it in Python, and give a module to jitquant.quantize with samples."
        )
    tokenization.check_has_words(name, tokenizer)
    # The library pads each batch, even one of a single text.
    tokenization.ensure_padding(tokenizer, modules.config)
    return tokenizer


def steps_of(read: Read) -> list[dict[str, Any]]:
    """The entries of ``modules.json``; none if there is no such file, or only an encoder with no head."""
    steps: list[dict[str, Any]] = read("modules.json") or []
    if len(steps) != 1 or not is_encoder(steps[0]):
        return steps
    config = read(Path(steps[0]["path"], "sentence_bert_config.json").as_posix()) or {}
    return steps if config.get("module_output_name") in {kind.feature for kind in KINDS.values()} else []


def is_encoder(step: dict[str, Any]) -> bool:
    return bool(step["type"].endswith("Transformer"))


def load(name: str, read: Read, revision: str | None) -> Pipeline:
    steps, kind = steps_of(read), (read(SETTINGS_FILE) or {}).get("model_type", "SentenceTransformer")
    _check_kind(name, kind)
    for step in steps:
        _check_is_builtin(name, step["type"], "sentence_transformers.")
        if step["type"].endswith(".Dense"):
            # The library would put Tanh in its place.
            config = read(f"{step['path']}/config.json") or {}
            _check_is_builtin(name, config.get("activation_function", "torch.nn.Tanh"), "torch.")
    cls = getattr(require("sentence_transformers", "hf"), kind)
    is_local = Path(name).is_dir()
    with _completed(name, _missing_fields(steps, read) if is_local else {}) as source:
        modules = cls(
            source,
            device="cpu",
            revision=revision,
            trust_remote_code=False,
            local_files_only=is_local,
            model_kwargs={**_LOADING},
        )
    return pipeline_of(name, modules)


def _check_kind(name: str, kind: str) -> None:
    if kind not in KINDS:
        raise ModelError(f"{name} is a {kind}. Of sentence-transformers, jitquant takes {', '.join(KINDS)}.")


def pipeline_of(name: str, modules: Any) -> Pipeline:
    """``modules`` is a model of the library, which this changes."""
    _check_kind(name, kind := modules.model_type)
    for module in modules:
        if _has_several_routes(module):
            notify(f"{name} has several routes. The result takes {module.default_route!r}, as encode does.")
        if hasattr(module, "chunk_size"):
            # A trace would fix the number of chunks, which only save memory.
            module.chunk_size = _ONE_CHUNK
    return Pipeline(name, modules.float().eval().requires_grad_(False), KINDS[kind])


def _check_is_builtin(name: str, cls: str, package: str) -> None:
    if not cls.startswith(package):
        raise ModelError(
            f"{name} needs the class {cls!r}, and jitquant never runs a model's own code. Load it in Python, "
            "and give it to jitquant.quantize."
        )


def _missing_fields(steps: list[dict[str, Any]], read: Read) -> dict[str, Any]:
    """Patched content for each file that lacks a field which the library requires but never uses."""
    files: dict[str, Any] = {}
    if not all("name" in step for step in steps):
        files["modules.json"] = [{"name": str(index)} | step for index, step in enumerate(steps)]
    for file in (f"{step['path']}/config.json" for step in steps if step["type"].endswith(".Pooling")):
        config = read(file) or {}
        if config and not any(key.endswith("embedding_dimension") for key in config):
            files[file] = config | {"embedding_dimension": (read("config.json") or {}).get("hidden_size", 1)}
    return files


@contextlib.contextmanager
def _completed(name: str, files: dict[str, Any]) -> Iterator[str]:
    """The model's name, or a folder of links to its files in which ``files`` replace the originals."""
    if not files:
        yield name
        return
    with tempfile.TemporaryDirectory(prefix="jitquant-") as temporary:
        folder = Path(temporary, "model")
        shutil.copytree(Path(name).resolve(), folder, copy_function=os.symlink)
        for file, content in files.items():
            if ".." not in Path(file).parts and not Path(file).is_absolute():
                (folder / file).unlink()
                (folder / file).write_text(json.dumps(content), "utf-8")
        yield str(folder)
