"""Names the tensors in a model's result, and tells whether one holds logits or embeddings."""

import re
import zlib
from collections.abc import Collection
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path

from ..passes import torchscript

LOGITS, EMBEDDINGS = "logits", "embeddings"

_KEYWORDS = {
    LOGITS: re.compile("logit|log_?prob", re.IGNORECASE),
    EMBEDDINGS: re.compile("embed|hidden_state|pooler_output|pooled", re.IGNORECASE),
}
# Rows that spread wider than this are not logits, as their softmax would be one-hot.
_MAX_LOGIT_SPREAD = 12.0


class Outputs(dict[str, Tensor]):
    """A result whose tensors have their names already."""


def leaves(method: str, result: Any, detach: bool = True) -> dict[str, Tensor]:
    """The tensors and numbers in a result, as dense tensors under names such as ``forward[0]``.

    A string becomes one integer label for each of its words.
    """
    if isinstance(result, Outputs):
        return {name: x.detach() if detach else x for name, x in result.items()}
    found = {}
    for path, leaf in tree_flatten_with_path(result)[0]:
        if isinstance(leaf, Tensor | int | float):
            tensor = torch.as_tensor(leaf).detach() if detach else torch.as_tensor(leaf)
            tensor = tensor.to_padded_tensor(0.0) if tensor.is_nested else tensor.to_dense()
            tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
            found[method + keystr(path)] = tensor.dequantize() if tensor.is_quantized else tensor
        elif isinstance(leaf, str):
            words = [zlib.crc32(word.encode(errors="replace")) for word in leaf.split()]
            found[method + keystr(path)] = torch.tensor(words, dtype=torch.long)
        elif type(leaf) in torchscript.script_classes and not isinstance(leaf, Enum):
            for field, part in vars(leaf).items():
                found |= leaves(f"{method}{keystr(path)}.{field}", part, detach)
    return found


def kind_by_name(name: str) -> str:
    """``LOGITS``, ``EMBEDDINGS`` or "", from the innermost part of the name that has one of the keywords."""
    parts = reversed(name.split("["))
    return next((kind for part in parts for kind, words in _KEYWORDS.items() if words.search(part)), "")


def has_rows(values: Tensor) -> bool:
    """Whether the last axis may be one of classes or features, unlike that of an image or a cache."""
    return (
        values.is_floating_point() and 1 <= values.dim() <= 3 and values.shape[-1] > 1 and values.numel() > 0
    )


def are_probabilities(values: Tensor) -> bool:
    low, high = torch.aminmax(values)
    return bool(low >= 0 and high <= 1)


def are_logits(name: str, values: Tensor, widths: Collection[int]) -> bool:
    """Whether an output holds logits. ``widths`` are those of the linear layers that may give some."""
    kind = kind_by_name(name)
    if kind == EMBEDDINGS or not has_rows(values):
        return False
    if not kind and (values.shape[-1] not in widths or are_probabilities(values)):
        return False
    rows = values.reshape(-1, values.shape[-1])
    rows = rows[:: max(1, len(rows) // 16)].float()
    # Medians ignore the classes that a large negative number masks.
    distances = (rows - rows.median(-1, keepdim=True).values).abs()
    return bool(1.5 * distances.nan_to_num(0.0, 0.0).median() <= _MAX_LOGIT_SPREAD)
