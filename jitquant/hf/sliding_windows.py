"""Bounds the cache of each layer that attends to a sliding window.

transformers' own cache for such a layer branches on the length so far, which a trace cannot follow.
"""

import functools
from typing import Any

from torch import Tensor

from ..runtime.extras import require


def sizes_of(model: Any) -> dict[int, int]:
    """The size of the window, by the number of each layer that has one."""
    cache = require("transformers", "hf").DynamicCache(config=model.config.get_text_config(decoder=True))
    sizes = (getattr(layer, "sliding_window", 0) for layer in cache.layers)
    return {index: size for index, size in enumerate(sizes) if size > 1}


def resume(cache: Any, sizes: dict[int, int], mask: Tensor) -> None:
    """Tell the layers with a window that their keys are those of the last positions of ``mask``."""
    for index, layer in enumerate(cache.layers):
        if index in sizes:
            layer.is_sliding = True
            layer.get_seq_length = lambda: mask.size(1)
            layer.get_mask_sizes = functools.partial(_mask_sizes, layer, mask.size(1) - layer.keys.size(2))


def _mask_sizes(layer: Any, dropped: Any, *queries: Any) -> tuple[Any, Any]:
    """The number of keys that the queries attend to, and the position of the first."""
    return type(layer).get_mask_sizes(layer, *queries)[0] - dropped, dropped


def trim(cache: Any, sizes: dict[int, int]) -> None:
    for index, layer in enumerate(cache.layers):
        if index in sizes:
            # The next token is in its own window.
            layer.keys, layer.values = (x[:, :, 1 - sizes[index] :] for x in (layer.keys, layer.values))
