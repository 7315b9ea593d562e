"""A result with the files that were saved beside it: its config, tokenizer and processor."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.jit import ScriptModule

from ...passes.errors import ModelError
from ...passes.ir import types
from ...runtime.calls import signature_of
from ...runtime.extras import require
from ..pretrained import MODALITIES, PROCESSOR_PARTS, Modality
from ..sentence_models import SETTINGS_FILE

_LOCAL = {"local_files_only": True, "trust_remote_code": False}
_PARTS = {Modality.IMAGES: "image_processor", Modality.AUDIO: "feature_extractor"}
# sentence-transformers leaves one of these in the config of a model that it has trained as a CrossEncoder.
_RERANKER_KEYS = {"sentence_transformers", "sbert_ce_default_activation_function"}


@dataclass(frozen=True, repr=False)
class Stored:
    """``max_bytes`` bounds the size of its archive, if that is known."""

    name: str
    module: ScriptModule
    files: dict[str, bytes]
    max_bytes: int | None = None

    def check(self) -> None:
        has_processor = self.files.keys() & {"tokenizer_config.json", "preprocessor_config.json"}
        if not has_processor or not self.modality:
            raise ModelError(
                f"{self.name} was not made by quantize_pretrained or jitquant quantize --hf, as it holds no "
                "tokenizer or processor for its input. Open it with jitquant.load."
            )
        if signature_of(self.module, "forward").returns[0].type != types.dict_of(types.STR, types.TENSOR):
            raise ModelError(f"{self.name} is an export. Give the file that it was exported from.")

    def json(self, file: str) -> dict[str, Any]:
        content: dict[str, Any] = json.loads(self.files.get(file, "{}"))
        return content

    @property
    def inputs(self) -> list[str]:
        return list(signature_of(self.module, "forward").positions)

    @property
    def modality(self) -> Modality | None:
        return next((MODALITIES[name] for name in self.inputs if name in MODALITIES), None)

    @property
    def generates(self) -> bool:
        return hasattr(self.module, "core")

    @property
    def is_reranker(self) -> bool:
        config = self.json("config.json")
        return self.is_text_classifier and not _RERANKER_KEYS.isdisjoint(config)

    @property
    def is_text_classifier(self) -> bool:
        (architecture, *_) = self.json("config.json").get("architectures") or [""]
        return self.modality is Modality.TEXT and architecture.endswith("ForSequenceClassification")

    def sentence_kind(self, folder: Path) -> str | None:
        """The class of sentence-transformers whose modules were traced, if any were."""
        if SETTINGS_FILE in self.files:
            return str(self.json(SETTINGS_FILE).get("model_type", "SentenceTransformer"))
        if self.modality is not Modality.TEXT or self.generates or self.is_text_classifier:
            return None
        # Earlier releases stored the settings only if the model came with some.
        batch = self.part(folder, "tokenizer")(["a short text"], truncation=True, return_tensors="pt")
        outputs = self.module(**{name: x for name, x in batch.items() if name in self.inputs})
        return "SentenceTransformer" if "sentence_embedding" in outputs else None

    @contextlib.contextmanager
    def unpacked(self) -> Iterator[Path]:
        """A temporary folder with the files, as the libraries read only from folders."""
        with tempfile.TemporaryDirectory(prefix="jitquant-") as temporary:
            folder = Path(temporary).resolve()
            for name, content in self.files.items():
                if not (path := (folder / name).resolve()).is_relative_to(folder):
                    raise ModelError(
                        f"{self.name} holds a file named {name!r}, which leads out of its folder."
                    )
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            yield folder

    def config(self, folder: Path) -> Any:
        transformers = require("transformers", "hf")
        if "config.json" not in self.files:
            return transformers.PreTrainedConfig()
        config = transformers.AutoConfig.from_pretrained(folder, **_LOCAL)
        # The file could name a kernel to download. No layer of the original will run.
        config._attn_implementation = config._experts_implementation = "eager"
        config.name_or_path = ""
        return config

    def part(self, folder: Path, part: str) -> Any:
        auto = getattr(require("transformers", "hf"), PROCESSOR_PARTS[part][0])
        return auto.from_pretrained(folder, **_LOCAL)

    def processors(self, folder: Path) -> dict[str, Any]:
        """Each part that the model has, and as ``processor`` all together, or else the one for its input."""
        names = [name for modality, name in _PARTS.items() if modality is self.modality]
        names += ["tokenizer"] * ("tokenizer_config.json" in self.files)
        parts = {name: self.part(folder, name) for name in names}
        transformers = require("transformers", "hf")
        whole = transformers.AutoProcessor.from_pretrained(folder, **_LOCAL) if len(parts) > 1 else None
        if not isinstance(whole, transformers.ProcessorMixin):
            return parts | {"processor": parts[names[0]]}
        return {name: getattr(whole, name, part) for name, part in parts.items()} | {"processor": whole}
