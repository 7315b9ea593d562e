"""A loaded Hugging Face model, with what prepares its input."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

from .sentence_models import Pipeline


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
        return most_positions_of(self.model, of_decoder=True)


def most_positions_of(model: Any, of_decoder: bool) -> int | None:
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
