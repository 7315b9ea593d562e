"""Keeps the core's keys and values in transformers' own ``DynamicCache``, without a copy.

That class then crops, selects and repeats them, and a caller can keep it between turns.
"""

from typing import Any

from torch import Tensor

from ...passes.errors import ConfigError
from .base import transformers

_DynamicLayer: Any = transformers.cache_utils.DynamicLayer


class _Layer(_DynamicLayer):  # type: ignore[misc]
    """A layer with a sliding window has ``dropped`` the keys of the first tokens."""

    dropped = 0

    def get_seq_length(self) -> int:
        return int(self.keys.size(2)) + self.dropped if self.is_initialized else 0

    def crop(self, count: int) -> None:
        if count and self.dropped:
            raise ConfigError("This cache has outgrown its sliding window, so it cannot be cropped.")
        super().crop(count)


def new(has_encoder: bool) -> Any:
    own = transformers.DynamicCache()
    return transformers.EncoderDecoderCache(own, transformers.DynamicCache()) if has_encoder else own


def parts_of(cache: Any, has_encoder: bool) -> tuple[Any, Any]:
    """The cache of the decoder's own tokens, and that of the encoder's states if there is one."""
    own, cross = getattr(cache, "self_attention_cache", cache), getattr(cache, "cross_attention_cache", None)
    if type(own) is not transformers.DynamicCache or own.offloading or has_encoder == (cross is None):
        wanted = "an EncoderDecoderCache of two DynamicCaches" if has_encoder else "a plain DynamicCache"
        raise ConfigError(f"A quantized model takes {wanted}, and this is a {type(own).__name__}.")
    return own, cross


def tensors_in(cache: Any) -> list[Tensor]:
    """Each layer's keys and values, or nothing if the cache is empty."""
    if not cache.get_seq_length():
        return []
    if not isinstance(cache.layers[0], _Layer):
        raise ConfigError("A quantized model cannot go on from another model's cache. Give an empty one.")
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def store(cache: Any, tensors: list[Tensor], length: int) -> None:
    """Make these the keys and values of ``length`` tokens."""
    if not cache.layers or not isinstance(cache.layers[0], _Layer):
        cache.layers = [_Layer() for _ in tensors[::2]]
    for layer, keys, values in zip(cache.layers, tensors[::2], tensors[1::2], strict=True):
        if not layer.is_initialized:
            layer.lazy_initialization(keys, values)
        layer.keys, layer.values, layer.dropped = keys, values, length - keys.size(2)
