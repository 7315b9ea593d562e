"""Traces a decoder as one pass with no cache, which is what an ONNX file holds.

    forward(input_ids, attention_mask) -> {"logits": ...}

Each row's tokens are moved in front of its padding, and their logits are moved back. So padding takes up
no position, whichever way the model counts or encodes positions.
"""

from typing import Any

import torch
from torch import Tensor
from torch.jit import ScriptModule

from .. import tracing
from .pretrained import Pretrained

_EXAMPLE_LENGTH, _EXAMPLE_PADDING = 7, 2


def trace_single_pass(pretrained: Pretrained) -> ScriptModule:
    tokens = torch.arange(3, 3 + 2 * _EXAMPLE_LENGTH).view(2, -1)
    mask = torch.ones_like(tokens)
    mask[1, :_EXAMPLE_PADDING] = 0
    example, defaults = {"input_ids": tokens, "attention_mask": mask}, {"attention_mask": torch.tensor(1)}
    entry = tracing.EntryPoint(_forward, [example], defaults, is_lenient=True)
    return tracing.trace(pretrained.model, {"forward": entry})


def _forward(model: Any, given: tracing.Arguments) -> dict[str, Tensor]:
    tokens = given["input_ids"]
    mask = given["attention_mask"].expand_as(tokens).long()
    places = torch.where(mask > 0, mask.cumsum(1), mask.sum(1, keepdim=True) + (1 - mask).cumsum(1)) - 1
    logits = model(
        input_ids=tokens.scatter(1, places, tokens),
        attention_mask=mask.scatter(1, places, mask),
        use_cache=False,
        return_dict=True,
    ).logits
    # A lookup of whole rows is a plain copy, where a gather would index each logit.
    rows = places + tokens.size(1) * torch.arange(tokens.size(0)).unsqueeze(1)
    return {"logits": logits.flatten(0, 1).index_select(0, rows.flatten()).view_as(logits)}
